"""The validation split of data that has none."""

import logging
from collections.abc import Mapping, Sequence

log = logging.getLogger(__name__)


def is_held_out(index: int) -> bool:
    """Without a validation split, every tenth sample is held out. Index 1 is the first, so two samples suffice."""
    return index % 10 == 1


def hold_out_validation[Item](splits: Mapping[str, Sequence[Item]], train: str, val: str) -> dict[str, Sequence[Item]]:
    """Return `train`, `val` and the other splits, in that order. An empty `val` takes its samples from `train`."""
    splits = {train: [], val: [], **splits}
    if not splits[val] and len(items := splits[train]) > 1:
        splits[val] = [item for index, item in enumerate(items) if is_held_out(index)]
        splits[train] = [item for index, item in enumerate(items) if not is_held_out(index)]
    return splits


def warn_about_holdout(val: str) -> None:
    log.warning("The source has no validation split, so every tenth training sample goes to '%s'.", val)
