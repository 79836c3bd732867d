"""Tables through the whole loader."""

import io
import itertools

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

from ocldata.datasets import ArrowDataModule, Pad
from ocldata.errors import DataError, SampleError
from ocldata.transforms import Filter, SimpleTransform
from tests.support.tables import NUMERIC_DTYPES, create_extreme_values, write_table


def create_tokens(row):
    return list(range(row, row + row % 5))


@pytest.fixture
def directory(tmp_path):
    for name, rows, file_format in [("0.arrow", range(13), "stream"), ("1.parquet", range(13, 30), "parquet")]:
        columns = {
            "row": pa.array(rows, pa.int8()),
            "tokens": pa.array(map(create_tokens, rows), pa.list_(pa.int16())),
            "metadata": [{"name": f"n{row}", "even": row % 2 == 0} for row in rows],
        }
        write_table(tmp_path / name, columns, file_format, chunk=4)
    return tmp_path


def collect_keys(loader):
    return [batch["__key__"] for batch in loader]


def test_every_width_reaches_torch_bit_for_bit(tmp_path):
    stored = {name: create_extreme_values(name, 8) for name in NUMERIC_DTYPES}
    lists = {f"{name}s": pa.ListArray.from_arrays(range(9), values) for name, values in stored.items()}
    (batch,) = ArrowDataModule(val_files=write_table(tmp_path / "t", stored | lists, "parquet")).val_dataloader()
    for name, values in stored.items():
        for tensor in (batch[name], batch[f"{name}s"]):
            assert tensor.dtype == getattr(torch, name) and tensor.numpy().tobytes() == values.tobytes()


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_shuffled_padded_batches(directory, workers, per_sample):
    data = ArrowDataModule(
        directory,
        batch_size=7,
        num_workers=workers,
        train_transforms={"same": SimpleTransform({"tokens": np.copy}, batch_transform=False)} if per_sample else None,
        fields=["row", "tokens", "metadata"],
        collate=Pad({"tokens": -1}, ["tokens"]),
        dtypes={"integers": "int64"},
    )
    batches = list(data.train_dataloader())
    data.close()
    seen = [row for batch in batches for row in batch["row"].tolist()]
    assert len(set(seen)) == 28 and seen != sorted(seen)
    for batch in batches:
        rows = batch["row"].tolist()
        longest = max(row % 5 for row in rows)
        assert batch["__key__"] == list(map(str, rows)) and batch["tokens"].dtype == torch.int64
        assert batch["tokens"].tolist() == [create_tokens(row) + [-1] * (longest - row % 5) for row in rows]
        assert batch["tokens_length"].tolist() == [row % 5 for row in rows]
        assert batch["metadata"]["name"] == [f"n{row}" for row in rows]
        assert batch["metadata"]["even"].tolist() == [row % 2 == 0 for row in rows]


def test_ragged_rows_need_padding(directory):
    with pytest.raises(DataError, match=r"'tokens'.*collate: pad"):
        list(ArrowDataModule(val_files=directory).val_dataloader())


def test_writing_into_samples_and_batches_changes_no_later_epoch(directory):
    def increment_in_place(array):
        array += 1
        return array

    transforms = {"add": SimpleTransform({"tokens": increment_in_place}, batch_transform=False)}
    data = ArrowDataModule(val_files=directory, num_workers=0, eval_transforms=transforms)
    for _ in range(2):
        assert [(sample["tokens"] - 1).tolist() for sample in data.val_data_iterator()] == list(
            map(create_tokens, range(30))
        )
    loader = ArrowDataModule(val_files=directory, fields="row").val_dataloader()
    assert [next(iter(loader))["row"].add_(1).tolist() for _ in range(2)] == [list(range(1, 31))] * 2


def test_filters_and_resume_after_a_move(directory, tmp_path_factory):
    def create_loader(path):
        transforms = {"odd": Filter(lambda row: row % 2, ["row"])}
        return ArrowDataModule(path, batch_size=3, num_workers=0, train_transforms=transforms).train_dataloader()

    whole, interrupted = collect_keys(create_loader(directory)), create_loader(directory)
    assert sorted(map(int, itertools.chain(*whole))) == list(range(1, 30, 2))
    assert collect_keys(itertools.islice(interrupted, 2)) == whole[:2]
    state = interrupted.state_dict()
    resumed = create_loader(directory.rename(tmp_path_factory.mktemp("moved") / "tables"))
    resumed.load_state_dict(state)
    assert collect_keys(resumed) == whole[2:]


def test_nulls_stop_the_loader_or_are_skipped(tmp_path):
    path = write_table(tmp_path / "t", {"x": [1, None, 3, 4], "url": [None, "b", "c", None]})
    with pytest.raises(SampleError, match="row 1, column 'x'"):
        list(ArrowDataModule(val_files=path).val_dataloader())
    loader = ArrowDataModule(val_files=path, batch_size=3, on_error="skip").val_dataloader()
    assert [(batch["x"].tolist(), batch["url"]) for batch in loader] == [([1, 3], [None, "c"]), ([4], [None])]
    assert loader.skipped == 1


def test_images_are_new_after_a_rewrite(tmp_path):
    for level in (10, 20):
        stream = io.BytesIO()
        Image.new("L", (3, 2), level).save(stream, "PNG")
        path = write_table(tmp_path / "t", {"image": [stream.getvalue()] * 4}, "parquet")
        loader = ArrowDataModule(val_files=path, decode={"image": "png"}).val_dataloader()
        for _ in range(2):
            (batch,) = loader
            assert torch.equal(batch["image"], torch.full((4, 2, 3, 3), level, dtype=torch.uint8))
