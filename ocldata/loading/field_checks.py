"""Refuse options that name a field which does not exist."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ocldata.errors import ConfigError, format_suggestion
from ocldata.execution.batches import map_leaves
from ocldata.execution.calls import isolate_rng_and_threads
from ocldata.execution.streaming import SampleStream
from ocldata.loading.loader import Loader
from ocldata.operators.base import parse_field_names
from ocldata.sampling.batch_sampler import BatchRequest
from ocldata.sources.base import match_stored_fields


def check_field_names(loader: Loader, known_fields: Iterable[set[str]]) -> None:
    """Raise unless each named field is in one of the sets, of which only as many are evaluated as needed."""
    unknown = dict.fromkeys(loader.plan.dtypes.fields, "dtypes")
    for prefix, plan in loader.plan.iterate_source_plans():
        unknown |= dict.fromkeys(getattr(plan.options, "decode", None) or (), f"{prefix}decode")
        unknown |= dict.fromkeys(parse_field_names(plan.options.fields), f"{prefix}fields")
    known: set[str] = set()
    for fields in known_fields:
        known |= fields
        unknown = {field: option for field, option in unknown.items() if not match_stored_fields(list(known), {field})}
        if not unknown:
            return
    field, option = min(unknown.items())
    raise ConfigError(f"{option} names the unknown field '{field}'. {format_suggestion(field, known)}")


def iterate_known_fields(loader: Loader) -> Iterator[set[str]]:
    """Yield the declared and stored fields, and then those of a real batch."""
    plans = [plan for _, plan in loader.plan.iterate_source_plans()]
    outputs = (field for plan in plans for node in plan.transforms for field in getattr(node.transform, "outputs", ()))
    yield {"__key__", *outputs, *(field for plan in plans for field in plan.source.fields)}
    collator = loader.pipeline.collator
    with isolate_rng_and_threads():
        if loader.plan.streaming_node:
            requests = (BatchRequest(0, np.array([sample_id])) for sample_id in range(loader.plan.order.size))
            samples = (sample for request in requests for sample in collator.runner.load_samples(request))
            stream = SampleStream(collator, 0, loader.batch_sampler.context, lambda message: None)
            batch: Any = next(stream.collate_batches(samples, loader.batch_size, drop_last=False), {})
        else:
            batch = collator.create_empty_batch()
    names = set(batch) if isinstance(batch, Mapping) else set()
    map_leaves(batch, lambda field, _: names.add(field))
    yield names
