"""Building a `_target_` and checking its arguments."""

import pytest

from ocldata import load_datamodule
from ocldata.config.signatures import check_arguments
from ocldata.errors import ConfigError


def test_decord_ctx_error_names_the_key_to_delete():
    step = "{_target_:ocldata.transforms.VideoDecoder,fields:[video],video_reader_kwargs:{ctx:{_target_:decord.cpu}}}"
    with pytest.raises(ConfigError, match=r"video_reader_kwargs\.ctx belongs to decord"):
        load_datamodule("dummy", [f"+dataset.train_transforms.decode={step}"])


def test_a_target_may_be_annotated_with_types_that_it_does_not_import():
    def make(size: int, table: NotImported | None = None): ...  # noqa: F821

    check_arguments(make, {"size": 1, "table": "any"}, "step")
    with pytest.raises(ConfigError, match=r"step\.size: expected an integer"):
        check_arguments(make, {"size": "one"}, "step")
