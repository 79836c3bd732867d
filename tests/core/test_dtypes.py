"""`dtypes`, against exact arithmetic and through each kind of datamodule."""

import itertools
import math

import numpy as np
import pyarrow as pa
import pytest
import torch

from ocldata.core.dtypes import Dtypes, cast_tensor, check_cast
from ocldata.datasets import ArrowDataModule, DummyDataModule, MixedDataModule, WebdatasetDataModule
from ocldata.errors import ConfigError, DataError
from ocldata.transforms import SimpleTransform
from tests.support.tables import NUMERIC_DTYPES, write_table
from tests.support.tars import write_tar

TARGETS = [*NUMERIC_DTYPES, "bfloat16", "bool"]
PRECISION = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
POWERS = (0, 1, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64)
INTEGERS = sorted({sign * 2**power + step for power in POWERS for sign in (1, -1) for step in (-1, 0, 1)})


def is_representable(dtype, value):
    """Whether a dtype has exactly this integer, computed without casting anything."""
    if dtype == "bool":
        return value in (0, 1)
    if dtype not in PRECISION:
        return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    return len(f"{abs(value):b}".rstrip("0")) <= PRECISION[dtype] and (dtype != "float16" or abs(value) <= 65504)


def convert_value(value, source, target):
    tensor, target = torch.tensor([0, value], dtype=getattr(torch, source)), getattr(torch, target)
    check_cast("x", tensor, target)
    result = cast_tensor(tensor, target)
    assert result.dtype == target
    return result[1].item()


@pytest.mark.parametrize("source", [*NUMERIC_DTYPES, "bfloat16"])
def test_an_integer_is_preserved_or_refused(source):
    for target, value in itertools.product(TARGETS, INTEGERS):
        if not is_representable(source, value) or (source in PRECISION and target in PRECISION):
            continue
        stored = float(value) if source in PRECISION else value
        if is_representable(target, value):
            assert convert_value(stored, source, target) == value, (target, value)
        else:
            with pytest.raises(DataError, match=f"'x' holds .*, which {target} cannot"):
                pytest.fail(f"{value} became {convert_value(stored, source, target)} as {target}")


@pytest.mark.parametrize("value", [0.5, math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("target", ["int64", "uint8", "bool"])
def test_other_floats_never_become_integers(value, target):
    with pytest.raises(DataError):
        convert_value(value, "float32", target)


def test_floats_round_only_when_narrowed():
    assert convert_value(0.1, "float64", "float32") == float(np.float32(0.1))
    assert convert_value(0.1, "float16", "float64") == float(np.float16(0.1))
    assert convert_value(1 + 2**-9, "float32", "bfloat16") == 1


def test_a_dtype_may_be_named_as_torch_or_numpy_do():
    entries = {"a": torch.int16, "b": np.int16, "c": np.dtype("int16"), "d": "torch.int16", "e": None}
    assert Dtypes(entries).targets == dict.fromkeys("abcd", torch.int16)


@pytest.fixture
def table(tmp_path):
    columns = {
        "ids": pa.array([[1, 300], [-2, 4]], pa.list_(pa.int16())),
        "small": pa.array([1, 2], pa.uint8()),
        "flag": [True, False],
        "score": pa.array([0.1, 0.2], pa.float64()),
        "span": pa.array([{"start": 1, "end": 2}] * 2, pa.struct({"start": pa.int8(), "end": pa.int8()})),
        "text": ["a", "b"],
    }
    return write_table(tmp_path / "table", columns)


def load_first_batch(table, device=None, **options):
    return next(iter(ArrowDataModule(val_files=table, num_workers=0, **options).val_dataloader(device)))


def test_a_field_entry_overrides_its_category(table):
    dtypes = {"small": "uint8", "integers": "int64", "floats": "bfloat16", "span.end": "float32"}
    batch = load_first_batch(table, dtypes=dtypes)
    assert batch["ids"].dtype == batch["span"]["start"].dtype == torch.int64
    assert batch["ids"].tolist() == [[1, 300], [-2, 4]]
    assert (batch["small"].dtype, batch["flag"].dtype) == (torch.uint8, torch.bool)
    assert (batch["score"].dtype, batch["span"]["end"].dtype) == (torch.bfloat16, torch.float32)
    assert batch["text"] == ["a", "b"] and type(batch["batch_size"]) is int


def test_the_cast_follows_the_transforms(table):
    transforms = {"halve": SimpleTransform({"ids": lambda ids: ids / 2}, batch_transform=True)}
    batch = load_first_batch(table, eval_transforms=transforms, dtypes={"integers": "int8", "floats": "float16"})
    assert batch["ids"].dtype == torch.float16 and batch["ids"].tolist() == [[0.5, 150], [-1, 2]]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_cast_that_changes_a_value_stops_the_loader(table, on_error):
    with pytest.raises(DataError, match="'ids' holds 300, which int8"):
        load_first_batch(table, dtypes={"integers": "int8"}, on_error=on_error)


def test_unknown_names_are_refused_before_any_batch(table):
    with pytest.raises(ConfigError, match=r"dtypes\.ids.*'int46'"):
        ArrowDataModule(table, dtypes={"ids": "int46"})
    with pytest.raises(ConfigError, match="dtypes maps fields"):
        ArrowDataModule(table, dtypes="int64")
    with pytest.raises(ConfigError, match=r"dtypes\.text: the field holds text"):
        load_first_batch(table, dtypes={"text": "int64"})
    for name, nearest in [("idz", "ids"), ("span.ned", "span.end")]:
        with pytest.raises(ConfigError, match=f"'{name}'.*'{nearest}'"):
            ArrowDataModule(table, batch_size=2, dtypes={name: "int64"}).train_dataloader()


def test_an_entry_for_a_non_array_field_is_refused():
    batch = {"text": [None, "a"], "span": {"words": [[], ["b"]], "end": torch.ones(2)}, "ids": [1, 2], "none": []}
    Dtypes(dict.fromkeys(["span", "span.end", "none", "absent", "integers"], "int64")).check_castable(batch)
    for field, kind in {"text": "text", "span.words": "text", "ids": "Python objects of type int"}.items():
        with pytest.raises(ConfigError, match=f"dtypes.{field}: the field holds {kind}"):
            Dtypes({field: "int64"}).check_castable(batch)


def test_every_datamodule_takes_dtypes(tmp_path, table):
    shard = write_tar(tmp_path / "0.tar", [(f"{key}.ids.npy", np.int16([1, 300])) for key in "ab"])
    options = {"batch_size": 2, "num_workers": 0, "dtypes": {"ids": "float64"}}
    for data in (
        WebdatasetDataModule(shard, **options),
        DummyDataModule({"ids": [2]}, {"ids": "categorical_9"}, **options),
        MixedDataModule(
            {"a": WebdatasetDataModule(shard), "b": ArrowDataModule(table, fields="ids")}, {"a": 1, "b": 1}, **options
        ),
    ):
        assert next(iter(data.train_dataloader()))["ids"].dtype == torch.float64


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(table):
    batch = load_first_batch(table, "cuda", dtypes={"integers": "int64"})
    assert batch["ids"].is_cuda and batch["ids"].dtype == torch.int64 and batch["ids"].tolist() == [[1, 300], [-2, 4]]
