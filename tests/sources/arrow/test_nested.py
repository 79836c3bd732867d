"""Batches of lists that are not arrays: uneven lists of numbers, and lists of structs, text and images."""

import io

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ocldata.datasets import ArrowDataModule, Pad
from ocldata.errors import ConfigError, DataError
from ocldata.transforms import Map
from tests.support.tables import write_table

OBJECTS = pa.list_(pa.struct({"box": pa.list_(pa.float32()), "category": pa.uint8(), "name": pa.string()}))
CAT, DOG = {"box": [1, 2], "category": 3, "name": "cat"}, {"box": [4, 5], "category": 6, "name": "dog"}

both_paths = pytest.mark.parametrize("per_sample", [False, True])


def load_batches(directory, columns, per_sample=False, function=dict, **options):
    data = ArrowDataModule(
        val_files=write_table(directory / "table", columns, chunk=2),
        eval_transforms={"each": Map(function, list(columns), batch_transform=False)} if per_sample else None,
        **{"num_workers": 0, "collate": "pad"} | options,
    )
    result = list(data.val_dataloader())
    data.close()
    return result


def pad_rows(rows, depth, pad_value):
    sizes, level = [], [rows]
    for _ in range(depth + 1):
        sizes.append(max(map(len, level), default=0))
        level = [item for items in level for item in items]
    out = np.full(sizes, pad_value, np.int16)

    def fill(target, items):
        for index, item in enumerate(items):
            fill(target[index], item) if isinstance(item, list) else target.put(index, item)

    fill(out, rows)
    return out


@settings(max_examples=60)
@given(st.data(), st.integers(2, 3), st.booleans())
def test_uneven_lists_are_padded_along_every_axis(tmp_path_factory, data, depth, per_sample):
    row, arrow_type = st.integers(0, 255), pa.uint8()
    for _ in range(depth):
        row, arrow_type = st.lists(row, max_size=3), pa.list_(arrow_type)
    rows = data.draw(st.lists(row, min_size=1, max_size=4))
    options = {"collate": Pad({"x": -100}, ["x"]), "dtypes": {"x": "int16"}}
    (batch,) = load_batches(tmp_path_factory.mktemp("uneven"), {"x": pa.array(rows, arrow_type)}, per_sample, **options)
    np.testing.assert_array_equal(batch["x"].numpy(), pad_rows(rows, depth, -100), strict=True)
    assert batch["x_length"].tolist() == list(map(len, rows))


@both_paths
@pytest.mark.parametrize("workers", [0, 2])
def test_lists_of_structs_become_a_dict_of_padded_tensors(tmp_path, per_sample, workers):
    columns = {"objects": pa.array([[CAT, DOG], [], [DOG], []], OBJECTS)}
    collate = Pad({"objects.category": 255}, ["objects"])
    full, empty = load_batches(tmp_path, columns, per_sample, batch_size=3, collate=collate, num_workers=workers)
    assert full["objects"]["box"].tolist() == [[[1, 2], [4, 5]], [[0, 0], [0, 0]], [[4, 5], [0, 0]]]
    assert full["objects"]["category"].tolist() == [[3, 6], [255, 255], [6, 255]]
    assert full["objects"]["name"] == [["cat", "dog"], [], ["dog"]]
    assert (full["objects_length"].tolist(), full["objects"]["batch_size"]) == ([2, 0, 1], 3)
    assert (empty["objects"]["box"].shape, empty["objects"]["box"].dtype) == ((1, 0, 0), torch.float32)
    assert (empty["objects"]["category"].shape, empty["objects"]["name"]) == ((1, 0), [[]])


@both_paths
def test_string_lists_are_not_transposed(tmp_path, per_sample):
    rows = [["a", "b"], ["c", "d"], ["e"], [], None, ["f"]]
    actual = load_batches(tmp_path, {"words": rows}, per_sample, batch_size=2, collate="stack")
    assert [words for batch in actual for words in batch["words"]] == rows


def test_lists_of_images_are_padded_cold_and_from_the_cache(tmp_path):
    stored = io.BytesIO()
    Image.new("RGB", (2, 1), (7, 8, 9)).save(stored, "png")
    image = {"bytes": stored.getvalue(), "path": "a.png"}
    features = '{"info": {"features": {"views": {"_type": "List", "feature": {"_type": "Image"}}}}}'
    table = pa.table({"views": [[image], [image, image]]}, metadata={"huggingface": features})
    loader = ArrowDataModule(
        val_files=write_table(tmp_path / "t", table), collate="pad", num_workers=0
    ).val_dataloader()
    expected = np.full((2, 2, 1, 2, 3), (7, 8, 9), np.uint8)
    expected[0, 1] = 0
    for _ in range(2):
        np.testing.assert_array_equal(next(iter(loader))["views"].numpy(), expected, strict=True)
        list(loader)


@both_paths
def test_without_padding_the_error_names_the_member(tmp_path, per_sample):
    with pytest.raises(DataError, match=r"'objects\.box'.*collate: pad"):
        load_batches(tmp_path, {"objects": pa.array([[CAT, DOG], [DOG]], OBJECTS)}, per_sample, collate="stack")


def test_lengths_within_a_struct(tmp_path):
    columns = {"answers": [{"start": [1], "id": 1}, {"start": [2, 3], "id": 2}]}
    (batch,) = load_batches(tmp_path, columns, collate=Pad(lengths="answers.start"))
    assert batch["answers"]["start_length"].tolist() == [1, 2]
    for name in ("answers.strat", "answers.id"):
        with pytest.raises(ConfigError, match=f"'{name}'"):
            load_batches(tmp_path, columns, collate=Pad(lengths=name))


def test_a_transform_may_slice_a_list_and_put_lists_into_it(tmp_path):
    def append_and_slice(sample):
        for item in sample["objects"]:
            item["box"] = [*item["box"].tolist(), 9]
        return sample | {"objects": sample["objects"][:2]}

    (batch,) = load_batches(tmp_path, {"objects": pa.array([[CAT, DOG, CAT], [DOG]], OBJECTS)}, True, append_and_slice)
    assert batch["objects"]["box"].tolist() == [[[1, 2, 9], [4, 5, 9]], [[4, 5, 9], [0, 0, 0]]]


def test_empty_poisson_batch_keeps_struct_members(tmp_path):
    table = write_table(tmp_path / "t", {"objects": pa.array([[CAT, DOG], [DOG]] * 20, OBJECTS)})
    loader = ArrowDataModule(table, batch_size=1, collate="pad", sampling="poisson", seed=0).train_dataloader()
    objects = next(batch["objects"] for batch in list(loader) if not batch["batch_size"])
    assert (objects["box"].shape, objects["name"]) == ((0, 2, 2), [])


def test_a_transform_may_write_into_arrays_at_any_depth(tmp_path):
    def increment_arrays(sample):
        for array in (sample["struct"]["even"], sample["struct"]["any"][0], sample["objects"][0]["box"]):
            array += 1
        return sample

    structs = [{"even": [1], "any": [[1], [2, 3]]}, {"even": [2], "any": [[4]]}]
    (batch,) = load_batches(
        tmp_path, {"struct": structs, "objects": pa.array([[CAT], [DOG]], OBJECTS)}, True, increment_arrays
    )
    assert batch["struct"]["even"].tolist() == [[2], [3]]
    assert batch["struct"]["any"].tolist() == [[[2, 0], [2, 3]], [[5, 0], [0, 0]]]
    assert batch["objects"]["box"].tolist() == [[[2, 3]], [[5, 6]]]
