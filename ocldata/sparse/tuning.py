"""Find the fastest grouping for each convolution of a model, and save it."""

import hashlib
import itertools
import json
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ocldata.core.torch_adapter import tree_map_only
from ocldata.errors import ConfigError
from ocldata.io.storage import atomic_write
from ocldata.sparse.conv import Conv3d
from ocldata.sparse.grouping import Grouping
from ocldata.sparse.neighbors import check_kmap_mode
from ocldata.sparse.tensor import SparseTensor

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
UNTUNED = Grouping()
CANDIDATES = [
    Grouping(tolerance, threshold)
    for tolerance in (0.0, 0.1, 0.25, 0.5, 0.75, 1.0)
    for threshold in (2**10, 2**12, 2**14, 2**16, 2**18, 2**31)
]
_MIN_CANDIDATE_COUNT = 3
_REPEAT_COUNT = 3
_MIN_SPEEDUP = 0.05  # A smaller speedup over the untuned layer may be noise.


def tune(
    model: nn.Module,
    data_loader: Iterable[Any],
    n_samples: int = 100,
    collect_fn: Callable[[Any], Any] = lambda batch: (batch["input"],),
    enable_fp16: bool = False,
    kmap_mode: str = "hashmap",
    save_dir: str | Path = "~/.torchsparse",
    tune_id: str = "temp",
) -> dict[str, Grouping]:
    """Time `model(*collect_fn(batch))` on `n_samples` batches, and give each `Conv3d` its fastest grouping.

    The result is saved as `save_dir/tune_id`, and loaded from there for the same model, device and options.

    Args:
        collect_fn: Returns the model's arguments for a batch of `data_loader`.
        enable_fp16: Whether to time under float16 autocast.
        kmap_mode: The neighbor search, `hashmap` or `grid`.
    """
    check_kmap_mode(kmap_mode)
    if n_samples < 1:
        raise ConfigError(f"n_samples must be at least 1, not {n_samples}.")
    if (name := str(tune_id)) in ("", "..") or Path(name).name != name:
        raise ConfigError(f"tune_id must be a plain file name, not {tune_id!r}. Pass the directory as save_dir.")
    layers = {name: module for name, module in model.named_modules() if isinstance(module, Conv3d)}
    if not layers:
        raise ConfigError(f"{type(model).__name__} has no ocldata.sparse.Conv3d to tune.")

    path = Path(save_dir).expanduser() / name
    metadata = {"version": FORMAT_VERSION, "fp16": bool(enable_fp16), "kmap_mode": kmap_mode}
    metadata |= _describe_model(model, layers)
    groupings = _load_groupings(path, metadata, layers)
    is_new = groupings is None
    if groupings is None:
        inputs = map(collect_fn, itertools.islice(data_loader, n_samples))
        groupings = _search_groupings(model, layers, inputs, enable_fp16, kmap_mode)
    for name, layer in layers.items():
        layer.grouping, layer.kmap_mode = groupings[name], kmap_mode
    if is_new:
        _save_groupings(path, metadata, groupings)
    return groupings


class _SuccessiveHalving:
    """A forward pre-hook that times the candidates on a layer's real inputs. Each input eliminates the slower half."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys([UNTUNED, *CANDIDATES], 0.0)

    def __call__(self, layer: Conv3d, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        (input,) = (*args, *kwargs.values())
        counts = layer.get_kernel_map(input).counts
        if not counts:
            return
        # Candidates that produce the same groups for this input share a measurement.
        distinct = {grouping.split(counts): grouping for grouping in self.seconds}
        rounds = [
            {groups: _measure_seconds(layer, input, grouping) for groups, grouping in distinct.items()}
            for _ in range(_REPEAT_COUNT)
        ]
        for grouping in self.seconds:
            self.seconds[grouping] += min(times[grouping.split(counts)] for times in rounds)
        totals = sorted(set(self.seconds.values()))
        limit = totals[: max(len(totals) // 2, _MIN_CANDIDATE_COUNT)][-1]
        self.seconds = {key: total for key, total in self.seconds.items() if total <= limit or key == UNTUNED}

    def get_fastest_grouping(self) -> Grouping:
        best = min(self.seconds, key=self.seconds.__getitem__)
        return best if self.seconds[best] < (1 - _MIN_SPEEDUP) * self.seconds[UNTUNED] else UNTUNED


def _measure_seconds(layer: Conv3d, input: SparseTensor, grouping: Grouping) -> float:
    device = layer.weight.device
    layer.get_kernel_map(input).padded_pairs.clear()  # Include padding, which is computed for each batch.
    torch.get_device_module(device).synchronize(device)
    start = time.perf_counter()
    layer.convolve(input, grouping)
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter() - start


def _search_groupings(
    model: nn.Module, layers: dict[str, Conv3d], inputs: Iterable[Any], fp16: bool, kmap_mode: str
) -> dict[str, Grouping]:
    device = next(iter(layers.values())).weight.device
    searches = {name: _SuccessiveHalving() for name in layers}
    batch_count = 0
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        for name, layer in layers.items():
            stack.callback(setattr, layer, "kmap_mode", layer.kmap_mode)
            stack.enter_context(layer.register_forward_pre_hook(searches[name], with_kwargs=True))
            layer.kmap_mode = kmap_mode
        model.eval()
        for arguments in inputs:
            moved = tree_map_only((SparseTensor, torch.Tensor), lambda value: value.to(device), arguments)
            with torch.no_grad(), torch.autocast(device.type, torch.float16, enabled=fp16):
                model(*moved if isinstance(moved, tuple | list) else [moved])
            batch_count += 1
    if not batch_count:
        raise ConfigError("tune needs at least one batch, and data_loader is empty.")
    return {name: search.get_fastest_grouping() for name, search in searches.items()}


def _describe_model(model: nn.Module, layers: dict[str, Conv3d]) -> dict[str, Any]:
    """The model structure and devices for which a result is valid. Weight values do not affect speed."""
    modules = [(name, type(module).__qualname__) for name, module in model.named_modules()]
    convolutions = [(layer.extra_repr(), str(layer.weight.dtype)) for layer in layers.values()]
    return {
        "model": hashlib.sha256(repr((modules, convolutions)).encode()).hexdigest(),
        "devices": sorted({_get_device_name(layer.weight.device) for layer in layers.values()}),
    }


def _get_device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu: {torch.cpu.get_capabilities().get('cpu_name')}"
    return f"cuda: {torch.cuda.get_device_name(device)}" if device.type == "cuda" else device.type


def _load_groupings(path: Path, metadata: dict[str, Any], layers: dict[str, Conv3d]) -> dict[str, Grouping] | None:
    try:
        saved = json.loads(path.read_bytes())
        if changed_keys := [key for key, value in metadata.items() if saved[key] != value]:
            log.warning("Tuning again: %s was saved with another %s.", path, ", ".join(changed_keys))
            return None
        entries = {name: saved["layers"][name] for name in layers}
        return {name: Grouping(float(entry["tolerance"]), int(entry["threshold"])) for name, entry in entries.items()}
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Choose another save_dir or tune_id.") from error
    except ValueError, KeyError, TypeError:
        log.warning("Tuning again: %s does not hold a result of ocldata's tune.", path)
        return None


def _save_groupings(path: Path, metadata: dict[str, Any], groupings: dict[str, Grouping]) -> None:
    result = {**metadata, "layers": {name: grouping._asdict() for name, grouping in groupings.items()}}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, 0o644) as file:
            file.write(json.dumps(result, indent=2).encode())
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another save_dir.") from error
