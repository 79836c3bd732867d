"""Override syntax, and errors for invalid overrides."""

import pytest
import torch
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example, given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from ocldata import config, load_datamodule
from ocldata.config.overrides import quote_override_value
from ocldata.errors import ConfigError
from tests.support.configs import FLIP, load_first_batch, write_yaml
from tests.support.tars import write_shards


def test_a_transform_is_added_changed_and_removed():
    plain = load_first_batch(load_datamodule("dummy"))["image"]
    add = [f"+dataset.train_transforms.t50_flip._target_={FLIP}", "dataset.train_transforms.t50_flip.p=1"]
    assert torch.equal(load_first_batch(load_datamodule("dummy", add))["image"], plain.flip(-1))
    halved = load_first_batch(load_datamodule("dummy", ["dataset.train_transforms.t90_normalize.std=1"]))["image"]
    torch.testing.assert_close(halved * 2, plain)
    for removal in ("dataset.train_transforms.t90_normalize=null", "~dataset.train_transforms.t90_normalize"):
        assert load_first_batch(load_datamodule("dummy", [removal]))["image"].dtype == torch.uint8
    assert load_first_batch(load_datamodule("dummy", ["preprocessing=square"]))["image"].shape == (4, 3, 128, 128)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+dataset.batch_sise=8", "'batch_size'"),
        ("dataset.batch_sise=8", "'batch_size'"),
        ("dataset.batch_size=many", "dataset.batch_size.*many"),
        ("+dataset.batch_size=1.5", "dataset.batch_size.*1.5"),
        ("sed=1", "'seed'"),
        ("+sed=1", "'seed'"),
        ("seed=one", "seed.*an integer"),
        ("dataset=clvr", "'clevr'"),
        ("+experiment=slot_attention/clevr7", "'slot_attention/clevr6'"),
        ("preprocessing=sqare", "'square'"),
        ("dataset.train_transforms.t90_normalise=null", "'t90_normalize'"),
        ("~dataset.train_transforms.t90_normalise", "'t90_normalize'"),
        ("+dataset.train_transforms.t90_normalise.std=1", "'t90_normalize'"),
        ("dataset.train_transforms.t90_normalize.men=1", "t90_normalize.men.*'mean'"),
        ("dataset.train_transforms.t90_normalize.std=0", "t90_normalize.*std above zero"),
        ("dataset.train_transforms.t90_normalize._target_=ocldata.transforms.Normalise", "'Normalize'"),
        ("dataset.train_transforms.t90_normalize._target_=ocldata.transform.Normalize", "'transforms'"),
        ("dataset.train_transforms.t90_normalize._target_=ocl.transforms.Map", "'ocldata.'"),
        ("dataset.train_transforms.t90_normalize._target_=nowhere.Thing", "no module 'nowhere'"),
        (f"+dataset.train_transforms.t50={{_target_:{FLIP},mask:[mask]}}", "'masks'"),
        (f"+dataset.train_transforms.t50={{_target_:{FLIP},p:half}}", "t50.p.*a number"),
        ("dataset.train_transforms.03_crop.size=3", "inside braces"),
        ("dataset.fields=[a", "Close every bracket"),
        ("dataset.collate=\"${lambda_fn:'print(1)'}\"", "dataset.collate.*one lambda"),
        ("dataset.collate=${torchvision_interpolation_mode:CUBIC}", "'BICUBIC'"),
        ("dataset.collate=${nothing}", "dataset.collate.*nothing"),
        ("clevr", "KEY=VALUE"),
    ],
)
def test_invalid_override_raises_a_short_error(override, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load_datamodule("dummy", [override])
    assert len(str(caught.value).splitlines()) <= 3


def test_paths_need_no_inner_quotes(tmp_path):
    shards = write_shards(tmp_path / "é a=b [1]", [2, 2, 2])
    write_yaml(tmp_path, "dataset/mine", "defaults: [base_webdataset]")
    arguments = ["+dataset=mine", f"dataset.val_shards={shards}/shard-00000{{1..2}}.tar"]
    assert load_first_batch(config.compose_datamodule(arguments, tmp_path), "val")["number"].tolist() == [2, 3, 4, 5]


@given(st.text("ab /\\\"'${}[],=é", min_size=1))
@example("\\${")
def test_quoted_override_value_round_trips(text):
    (override,) = OverridesParser.create().parse_overrides([f"key={quote_override_value(text)}"])
    assert OmegaConf.create({"key": override.value()}).key == text


@pytest.mark.parametrize("key", ["preprocessing", "+preprocessing"])
def test_preprocessing_replaces_the_old_one_or_none(tmp_path, key):
    write_yaml(tmp_path, "dataset/bare", "defaults: [base_webdataset, _self_]\ntrain_shards: data")
    write_yaml(tmp_path, "dataset/full", "defaults: [bare, {/preprocessing@_here_: clevr}, _self_]")
    for name in ("bare", "full"):
        transforms = load_datamodule(name, [f"{key}=square"], config_dir=tmp_path).train_transforms
        assert sorted(transforms) == ["t10_resize", "t20_crop", "t90_normalize"]


def test_workers_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("CORES", "3")
    assert load_datamodule("dummy", ["dataset.num_workers=${oc.env:CORES}"]).num_workers == 3


def test_weights_need_no_plus(tmp_path):
    write_yaml(tmp_path, "dataset/both", "defaults: [base_mixed, dummy@datasets.a, dummy@datasets.b, _self_]")
    overrides = ["dataset.weights.a=3", "dataset.weights.b=1"]
    assert load_datamodule("both", overrides, config_dir=tmp_path).weights == {"a": 3, "b": 1}
