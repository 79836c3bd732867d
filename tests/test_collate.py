import json
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate
from torchvision.transforms import ToTensor

from ocldata import ShardWriter, WebdatasetDataModule, collate_with_autopadding, collate_with_batch_size
from ocldata.collate import Pad, register_collate
from ocldata.core.batch import ColumnBatch
from ocldata.core.columns import RaggedColumn
from ocldata.errors import ConfigError, DataError
from ocldata.transforms import Rename, Resize, SimpleTransform
from tests.support.batches import assert_same, get_keys
from tests.support.tars import write_shards

Pair = namedtuple("Pair", "left right")


def create_sample(n):
    return {
        "tensor": torch.full((2, 3), n, dtype=torch.bfloat16),
        "array": np.full((2,), n, np.float16),
        "scalar": np.int8(n),
        "float": n / 3,
        "int": n,
        "bool": n > 0,
        "text": str(n),
        "bytes": b"x" * n,
        "pair": Pair(n, torch.tensor(n)),
        "list": [n, n / 2],
    }


@pytest.mark.parametrize("collate", [collate_with_batch_size, collate_with_autopadding])
def test_equal_shapes_collate_as_in_torch(collate):
    samples = [create_sample(n) for n in range(3)]
    assert_same(collate(samples), {**default_collate(samples), "batch_size": 3})
    assert_same(collate([1, 2]), torch.tensor([1, 2]))


def test_only_padding_gives_nested_mappings_a_batch_size():
    samples = [{"inner": {"n": 1}}] * 2
    assert set(collate_with_batch_size(samples)["inner"]) == {"n"}
    assert collate_with_autopadding(samples)["inner"]["batch_size"] == 2


@given(
    st.integers(1, 4).flatmap(lambda rank: st.lists(st.tuples(*[st.integers(0, 3)] * rank), min_size=1, max_size=4)),
    st.sampled_from([np.int8, np.int16, np.float64]),
)
def test_padding_equals_numpy_for_arrays_tensors_and_columns(shapes, dtype):
    arrays = [np.random.default_rng(0).integers(1, 99, shape).astype(dtype) for shape in shapes]
    max_shape = np.max(shapes, axis=0)
    padded = [np.pad(a, [(0, n) for n in max_shape - a.shape], constant_values=-1) for a in arrays]
    expected = {
        "x": torch.from_numpy(np.stack(padded)),
        "x_length": torch.tensor(shapes)[:, 0],
        "batch_size": len(shapes),
    }
    pad = Pad({"x": -1}, lengths="x")
    assert_same(pad([{"x": array} for array in arrays]), expected)
    assert_same(pad([{"x": torch.from_numpy(array)} for array in arrays]), expected)
    assert_same(pad(ColumnBatch({"x": RaggedColumn.from_arrays(arrays)})), expected)


@pytest.mark.parametrize(
    ("collate", "values", "error", "message"),
    [
        (collate_with_batch_size, [np.ones(2), np.ones(3)], ValueError, r"'a.b' has different shapes.*\[2\] and \[3\]"),
        (collate_with_autopadding, [np.ones(2), np.ones((2, 1))], ValueError, "'a.b' holds arrays of different ranks"),
        (collate_with_autopadding, [np.array(["x"])] * 2, TypeError, "'a.b' holds arrays of <U1"),
        (collate_with_autopadding, [np.array([None])] * 2, TypeError, "'a.b' holds arrays of object"),
        (collate_with_autopadding, [[1], [1, 2]], ValueError, "'a.b' holds sequences of different lengths"),
        (collate_with_autopadding, [1, None], TypeError, "'a.b' holds NoneType and int"),
        (collate_with_autopadding, [{"c": 1}, {"d": 1}], ValueError, "'a.b.c' is missing"),
        (collate_with_autopadding, [2**63, 1], ValueError, "'a.b' holds an integer that does not fit"),
        (Pad({"a.b": -1}), [np.ones(1, np.uint8), np.ones(2, np.uint8)], ValueError, "-1 does not fit uint8"),
        (Pad(lengths="aa"), [1, 2], ValueError, "unknown field 'aa'. Did you mean 'a'"),
    ],
)
def test_errors_name_the_field(collate, values, error, message):
    with pytest.raises(error, match=message):
        collate([{"a": {"b": value}} for value in values])


def test_a_field_named_batch_size_is_not_overwritten():
    with pytest.raises(ValueError, match="field 'batch_size'"):
        collate_with_batch_size([{"batch_size": 7}])


def test_a_registered_collate_gets_a_list_of_samples(tmp_path):
    register_collate("reversed", lambda samples: {"__key__": [sample["__key__"] for sample in samples[::-1]]})
    data = WebdatasetDataModule(None, write_shards(tmp_path, [4]), batch_size=2, collate="reversed")
    assert get_keys(data.val_dataloader()) == get_keys(data.val_dataloader()) == ["1", "0", "3", "2"]


def test_a_pad_value_need_only_fit_the_delivered_dtype(tmp_path):
    shards = write_shards(tmp_path, [2], lambda n: {"ids.npy": np.full(n + 1, 65535, np.uint16)})
    data = WebdatasetDataModule(None, shards, collate=Pad({"ids": -100}), dtypes={"integers": "int32"})
    for _ in range(2):
        assert_same(next(iter(data.val_dataloader()))["ids"], torch.tensor([[65535, -100], [65535, 65535]]).int())


def test_dtypes_apply_to_arrays_from_a_users_collate(tmp_path):
    def collate(samples):
        return {"number": np.int8([sample["number"] for sample in samples]), "other": np.ones(1)}

    data = WebdatasetDataModule(None, write_shards(tmp_path, [2]), collate=collate, dtypes={"number": "int64"})
    assert_same(list(data.val_dataloader()), [{"number": torch.arange(2), "other": np.ones(1), "batch_size": 2}])


def test_different_shapes_name_two_samples(tmp_path):
    shards = write_shards(tmp_path, [8], lambda n: {"x.npy": np.zeros(2 + (n == 5))})
    loader = WebdatasetDataModule(None, shards, num_workers=0).val_dataloader()
    for _ in ("cold", "cached"):
        with pytest.raises(ValueError, match=r"Field 'x'.*\[2\] and \[3\].*'0' and '5'"):
            list(loader)


@pytest.mark.parametrize("convert", [np.array, torch.tensor, list])
def test_pad_delivers_whole_shapes(convert):
    samples = [{"a": convert([[1, 2, 3]]), "b": "text"}, {"a": convert([[4], [5]]), "b": "text"}]
    assert Pad(shapes="a")(samples)["a_shape"].tolist() == [[1, 3], [2, 1]]
    with pytest.raises(ConfigError, match="shapes of field 'b'"):
        Pad(shapes="b")(samples)


@pytest.mark.parametrize("depth", [63, 64, 100])
def test_lists_that_are_too_deep_for_a_tensor_stay_lists(depth):
    value = json.loads("[" * depth + "1" + "]" * depth)
    collated = Pad()([{"json": value}] * 2)["json"]
    assert (collated.tolist() if depth < 64 else collated) == [value] * 2


@pytest.mark.parametrize("transforms", [{}, {"b": Resize(4)}, {"b": SimpleTransform({"image": ToTensor()})}])
def test_merged_fields_of_8_and_16_bits_are_refused(tmp_path, transforms):
    with ShardWriter(tmp_path / "val") as writer:
        writer.write({"bmp": np.full((8, 8), 200, np.uint8)})
        writer.write({"png": np.full((8, 8), 51400, np.uint16)})
    transforms = {"a": Rename({"bmp": "image", "png": "image"}), **transforms}
    options = {"val_shards": tmp_path / "val", "batch_size": 2, "num_workers": 0, "eval_transforms": transforms}
    with pytest.raises(DataError, match=r"'image' holds images of \w+ and \w+, whose scales differ"):
        list(WebdatasetDataModule(**options).val_dataloader())
    (batch,) = WebdatasetDataModule(**options, decode={"png": "uint8"}).val_dataloader()
    assert batch["image"][0].equal(batch["image"][1])
