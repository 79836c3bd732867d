import gzip
import io
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from ocldata import ArrowDataModule, WebdatasetDataModule
from ocldata.collate import Pad
from ocldata.sources.codecs import jpeg
from tests.support.batches import get_keys
from tests.support.tables import write_table
from tests.support.tars import write_shards


def create_loader(path, batch_size, field="tokens"):
    options = {"sampling": "bucketed", "sampling_field": field, "num_workers": 0, "collate": Pad(lengths="tokens")}
    return ArrowDataModule(path, batch_size=batch_size, **options).train_dataloader()


def write_tokens(path, lengths, **columns):
    tokens = pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)), np.ones(sum(lengths), np.int8))
    return write_table(path, {"tokens": tokens, **columns})


def test_padding_is_under_a_tenth_and_batches_differ_between_epochs(tmp_path):
    lengths = np.random.default_rng(0).lognormal(5, 1, 10_010).astype(int) + 1
    loader = create_loader(write_tokens(tmp_path / "a.arrow", lengths), 32)
    first, second = list(loader), list(loader)
    assert len(set(get_keys(first))) == len(loader) * 32 == 9984
    assert sum(batch["tokens"].sum() for batch in first) > 0.9 * sum(batch["tokens"].numel() for batch in first)
    assert len({frozenset(batch["__key__"]) for batch in first + second}) > 1.95 * len(loader)
    assert abs(np.corrcoef(np.log([batch["tokens"].shape[1] for batch in first]), range(len(first)))[0, 1]) < 0.2
    dropped = np.delete(lengths, np.array(get_keys(first), int))
    assert dropped.min() < np.median(lengths) < dropped.max()
    assert set(get_keys(first)) != set(get_keys(second))


def test_a_numeric_field_is_bucketed_by_its_value(tmp_path):
    path = write_tokens(tmp_path / "a.arrow", [1] * 120, year=np.arange(120) % 3 - 2000)
    assert {len(batch["year"].unique()) for batch in create_loader(path, 8, "year")} == {1}


def test_resuming_twice_with_other_batch_sizes_keeps_the_order(tmp_path):
    path = write_tokens(tmp_path / "a.arrow", np.arange(1, 97))
    expected, delivered, state = get_keys(create_loader(path, 8)), [], None
    for batch_size, step_count in [(8, 3), (6, 2), (5, None)]:
        loader = create_loader(path, batch_size)
        if state:
            loader.load_state_dict(state)
        delivered += get_keys(islice(loader, step_count))
        state = loader.state_dict()
    assert delivered == expected
    uninterrupted = create_loader(path, 5)
    list(uninterrupted)
    assert get_keys(loader) == get_keys(uninterrupted)


def test_images_are_bucketed_by_their_upright_aspect_ratio_from_headers(tmp_path, monkeypatch):
    def make_members(number):
        stream, exif, scale = io.BytesIO(), Image.Exif(), 8 + number
        exif[0x0112] = 6 if number % 2 else 1
        Image.new("RGB", (2 * scale, scale)).save(stream, "JPEG", exif=exif)
        return {"image.jpg": stream.getvalue()}

    calls, decode = [], jpeg.decode_rgb
    monkeypatch.setattr(jpeg, "decode_rgb", lambda *arguments: calls.append(1) or decode(*arguments))
    options = {"sampling": "bucketed", "sampling_field": "image", "num_workers": 0, "collate": Pad(shapes="image")}
    loader = WebdatasetDataModule(
        write_shards(tmp_path, [32], make_members), batch_size=4, **options
    ).train_dataloader()
    assert 0 < len(calls) < 8
    for batch in loader:
        assert len((batch["image_shape"][:, 0] / batch["image_shape"][:, 1]).unique()) == 1


@pytest.mark.parametrize("batch_size", [2, 7])
def test_compressed_shards_are_bucketed_within_windows(tmp_path, batch_size):
    write_shards(tmp_path / "plain", [14] * 40, lambda number: {"text.txt": "P1 1 1 " + "a" * (number % 2 * 50)})
    for path in (tmp_path / "plain").glob("*.tar"):
        (tmp_path / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    options = {"sampling": "bucketed", "sampling_field": "text", "num_workers": 0, "batch_size": batch_size}
    batches = list(WebdatasetDataModule(str(tmp_path / "*.gz"), **options).train_dataloader())
    assert len(set(get_keys(batches))) == 560
    assert sum(len(set(batch["text"])) > 1 for batch in batches) <= 4
    assert batch_size == 7 or len({int(key) // 14 for key in get_keys(batches[:64])}) < 20
