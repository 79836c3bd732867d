"""Split each `ModelFeatures` into a request, which workers make, and a `features` stage, which runs the module."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from ocldata.cache.fingerprints import compute_fingerprint
from ocldata.errors import ConfigError
from ocldata.execution.feature_extractor import EntrySpec, FeatureExtractor, compute_model_fingerprint
from ocldata.execution.features import RequestFeatures, ResolveFeatures
from ocldata.execution.plan import ExecutionPlan, Stage
from ocldata.io.cache_location import get_samples_directory
from ocldata.operators.chain import Node
from ocldata.planning.passes.caching import find_obstacle, has_only_library_code
from ocldata.planning.passes.placement import uses_fields
from ocldata.transforms import ModelFeatures, PackSequences, RandomHorizontalFlip, RandomVerticalFlip

_MAX_FLIP_COUNT = 4  # Each doubles the slots.


def check_feature_order(nodes: Sequence[Node]) -> None:
    """Refuse what would need a module's results in a worker."""
    for position, node in enumerate(nodes):
        for later in nodes[position + 1 :] if _is_model(node) else ():
            if later.is_expansion or isinstance(later.transform, PackSequences):
                raise ConfigError(
                    f"Transform '{later.name}' ({type(later.transform).__name__}) changes the number of samples, so it"
                    f" must come before ModelFeatures ('{node.name}')."
                )
            writes_input = node.transform.input_field in getattr(later.transform, "outputs", later.transform.fields)
            if later.keys < node.keys and (writes_input or getattr(later.transform, "may_write_any_field", True)):
                raise ConfigError(
                    f"ModelFeatures ('{node.name}') cannot take the result of the batch transform '{later.name}', which"
                    " runs after all transforms of samples. Give that a later key, or call the module in your model."
                )


def attach_feature_stages(plan: ExecutionPlan) -> ExecutionPlan:
    """Steps after a request stay in its stage, up to the first that uses the features."""
    reasons = [
        f"{node.name} runs its model on each sample, every time: it follows a streaming transform."
        for node in filter(_is_model, plan.get_stage("stream").nodes)
    ]
    *earlier, last = plan.sample_stages
    if not any(map(_is_model, last.nodes)):
        return replace(plan, reasons=(*plan.reasons, *reasons))
    stages: list[Stage] = [*earlier, replace(last, nodes=())]
    pending: list[Stage] = []
    preceding = [node for stage in earlier for node in stage.nodes]
    for node in last.nodes:
        if pending and uses_fields(node, [stage.nodes[0].transform.outputs[0] for stage in pending]):
            stages, pending = [*stages, *pending, Stage("features")], []
        added = node
        if _is_model(node):
            added, resolution, reason = _split_node(plan, node, preceding)
            pending.append(resolution)
            reasons.append(reason)
            if resolution.has_own_cache and not added.transform.hashes_inputs:
                # Copies, so that an edit within an epoch cannot put new results into the old entry.
                stages = [replace(stage, nodes=copy.deepcopy(stage.nodes)) for stage in stages]
        stages[-1] = replace(stages[-1], nodes=(*stages[-1].nodes, added))
        preceding.append(node)
    cuts = tuple(f"The cache ends before {node.name}:" for node in filter(_is_model, last.nodes))
    reasons = [reason for reason in plan.reasons if not reason.startswith(cuts)] + reasons
    return replace(plan, stages=(*stages, *pending, *plan.stages[len(earlier) + 1 :]), reasons=tuple(reasons))


def _is_model(node: Node) -> bool:
    return isinstance(node.transform, ModelFeatures) and node.is_indexable


def _split_node(plan: ExecutionPlan, node: Node, preceding: Sequence[Node]) -> tuple[Node, Stage, str]:
    """Return the request, the stage that resolves it, and a sentence for the printed plan."""
    transform, name = node.transform, node.name + plan.stream_suffix
    flips = [one for one in preceding if type(one.transform) in (RandomHorizontalFlip, RandomVerticalFlip)]
    flips, entry, hashes_inputs = flips[:_MAX_FLIP_COUNT], None, False
    if cause := _find_uncached_cause(plan, transform, [one for one in preceding if one not in flips]):
        reason, flips = f"{node.name} runs its model every time, on {plan.device}: {cause}.", []
    else:
        entry = _describe_entry(plan, transform, preceding, flips)
        # No key covers all that users' code depends on, such as files, or edits of another model within an epoch.
        hashes_inputs = any(map(_is_model, preceding)) or not has_only_library_code(preceding)
        outcomes = f", for both outcomes of {' and '.join(one.name for one in flips)}" * bool(flips)
        reason = f"{node.name} runs its model on {plan.device}. Its results are cached by the weights{outcomes}."
    draws = [one.transform if hashes_inputs else copy.copy(one.transform) for one in flips]
    request = Node(
        (f"{node.name} input",), RequestFeatures(transform, name, plan.index, draws, hashes_inputs), node.depth
    )
    resolve = replace(node, transform=ResolveFeatures(name, FeatureExtractor(transform, plan.device, entry)))
    stage = Stage("features", (resolve,), has_own_cache=entry is not None)
    return replace(request, seed_nodes=(*flips, request)), stage, reason


def _find_uncached_cause(plan: ExecutionPlan, transform: ModelFeatures, preceding: Sequence[Node]) -> str | None:
    if plan.options.cache == "off":
        return "cache=off"
    for node in preceding:
        if obstacle := None if _is_model(node) else find_obstacle(node, ignores_cost=True):
            return f"the results of {node.name} before it cannot be cached, as {obstacle}"
    if not (plan.source.identity or plan.source.version):
        return "the source has no identity"
    models = [transform.model, *(node.transform.model for node in filter(_is_model, preceding))]
    if not all(map(compute_model_fingerprint, models)):
        return "the model holds a value that cannot be hashed, such as an open file or TorchScript"
    try:
        return None if get_samples_directory() else "there is no usable cache directory"
    except OSError as error:
        return f"there is no usable cache directory ({error.strerror})"


def _describe_entry(
    plan: ExecutionPlan, transform: ModelFeatures, preceding: Sequence[Node], flips: Sequence[Node]
) -> EntrySpec:
    source, index = plan.source, plan.index
    steps = []
    for node in preceding:
        steps.append(step := copy.copy(node.transform) if node in flips or _is_model(node) else node.transform)
        if node in flips:
            step.p = None  # It decides only how often each outcome is read.
        elif _is_model(node):
            step.model = compute_model_fingerprint(step.model)
    data = [type(source).__qualname__, source.identity or source.version, bool(index.parts) and index.digest]
    key = compute_fingerprint([data, steps, transform.input_field, transform.dtype, transform.per_frame])
    label = (
        f"{type(transform.model).__name__} features of {len(source):,} samples, starting at {source.describe_row(0)}"
    )
    return EntrySpec(str(key), (index.size if index.parts else len(source)) << len(flips), label)
