import errno
import functools
import io
import multiprocessing
import os
import signal
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from ocldata import WebdatasetDataModule, preprocessing
from ocldata import transforms as T
from ocldata.cache import store
from ocldata.cache.store import FieldStore
from ocldata.collate import Pad
from ocldata.core.batch import ColumnBatch, concatenate_batches
from ocldata.errors import DataError
from ocldata.sources.shards import ShardSource
from tests.support.batches import assert_same, create_image
from tests.support.tars import write_shards


def create_members(number):
    image = create_image(number, 60 + number % 3, 80)
    return {"image.npy.gz": image, "mask.npy": (image[None, ..., :1] > 99) * np.uint8(255), "note.json": {"n": number}}


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "data", [20, 12], create_members)


@pytest.fixture
def reads(monkeypatch):
    """The rows that this process reads from shards."""
    rows, read = [], ShardSource.read_rows
    monkeypatch.setattr(
        ShardSource, "read_rows", lambda self, *args: rows.extend(args[0].tolist()) or read(self, *args)
    )
    return rows


def create_transforms(first=None):
    first = first or T.Resize([48, 64], masks="mask")
    return {"a": first, "b": T.RandomHorizontalFlip(masks="mask"), "c": T.Normalize()}


def load_epochs(shards, transforms=None, count=2, **options):
    options = {"batch_size": 4, "fields": "note", "train_transforms": transforms or create_transforms(), **options}
    loader = WebdatasetDataModule(shards, **options).train_dataloader()
    return [list(loader) for _ in range(count)]


def read_samples(cache, rows):
    return list(concatenate_batches(cache.read_rows(rows, rows)[0], rows))


def list_data_files(cache_dir):
    return list(cache_dir.glob("samples/*/data"))


@pytest.mark.parametrize("first", [None, T.RandomResizedCrop(16, masks="mask")], ids=["resized", "as decoded"])
def test_cold_warm_and_later_runs_equal_no_cache_and_read_once(shards, reads, first):
    expected = load_epochs(shards, create_transforms(first), cache="off")
    reads.clear()
    assert_same(load_epochs(shards, create_transforms(first)), expected)
    assert_same(load_epochs(shards, create_transforms(first)), expected)
    assert sorted(reads) == list(range(32))


def test_pixels_stay_uint8_masks_become_bits_and_only_the_owner_can_read(shards, cache_dir):
    load_epochs(shards)
    (data,) = list_data_files(cache_dir)
    assert data.stat().st_size < 32 * (48 * 64 * (3 + 1 / 8) + 400)
    for path in (data.parent.parent, data.parent, *data.parent.iterdir()):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def test_a_dataset_over_the_budget_is_cached_in_part(shards, cache_dir, reads, monkeypatch):
    expected = load_epochs(shards, cache="off")
    monkeypatch.setenv("OCLDATA_CACHE_LIMIT", "150K")
    reads.clear()
    assert_same(load_epochs(shards), expected)
    assert 32 < len(reads) < 64 and list_data_files(cache_dir)[0].stat().st_size <= 150 * 1024


def test_the_least_recently_used_entry_is_evicted(shards, reads, monkeypatch):
    monkeypatch.setenv("OCLDATA_CACHE_LIMIT", "750K")  # Enough for two entries.
    for height in (48, 49, 48, 50):
        load_epochs(shards, create_transforms(T.Resize([height, 64], masks="mask")), num_workers=0)
    for height, count in ((48, 0), (50, 0), (49, 32)):
        reads.clear()
        load_epochs(shards, create_transforms(T.Resize([height, 64], masks="mask")), num_workers=0)
        assert len(reads) == count


def test_a_changed_shard_parameter_or_decoding_is_never_served_stale(shards, tmp_path):
    load_epochs(shards)
    bicubic = create_transforms(T.Resize([48, 64], "bicubic", masks="mask"))
    assert_same(load_epochs(shards, bicubic), load_epochs(shards, bicubic, cache="off"))
    assert isinstance(load_epochs(shards, decode={"note": "bytes"})[0][0]["note"][0], bytes)
    data = WebdatasetDataModule(None, write_shards(tmp_path / "n", [3], lambda n: {"n.cls": n}))
    assert next(iter(data.val_dataloader()))["n"].tolist() == [0, 1, 2]
    write_shards(tmp_path / "n", [3], lambda n: {"n.cls": n + 5})
    assert next(iter(data.val_dataloader()))["n"].tolist() == [5, 6, 7]


def test_a_cached_loader_detects_a_rewritten_shard(tmp_path):
    loader = WebdatasetDataModule(None, write_shards(tmp_path, [3], lambda n: {"n.cls": n})).val_dataloader()
    list(loader)
    next(tmp_path.glob("*.tar")).chmod(0o600)
    assert [batch["n"].tolist() for batch in loader] == [[0, 1, 2]]
    write_shards(tmp_path, [3], lambda n: {"n.cls": n + 5})
    with pytest.raises(DataError, match="changed while it was in use"):
        list(loader)


def test_large_samples_are_stored_in_several_chunks(shards, reads, monkeypatch):
    expected = load_epochs(shards, cache="off")
    monkeypatch.setattr("ocldata.execution.runner._CHUNK_BYTES", 30_000)
    reads.clear()
    assert_same(load_epochs(shards), expected)
    assert sorted(reads) == list(range(32))


@pytest.mark.parametrize("limit", ["1G", "200K"])
def test_clips_are_read_about_once_whether_or_not_their_frames_fit(tmp_path, reads, monkeypatch, limit):
    clips = write_shards(tmp_path, [12], lambda n: {"image.npy": create_image(n, 8 * 30, 40).reshape(8, 30, 40, 3)})
    frames = {"a": T.SampleSlices(-1, "image")}
    expected = load_epochs(clips, frames, fields=None, cache="off")
    monkeypatch.setenv("OCLDATA_CACHE_LIMIT", limit)
    reads.clear()
    assert_same(load_epochs(clips, frames, fields=None), expected)
    assert sorted(reads) == list(range(12)) if limit == "1G" else 12 < len(reads) < 24


def test_editing_a_transform_does_not_corrupt_the_cache(shards):
    crop = T.CenterCrop(8)
    loader = WebdatasetDataModule(shards, train_transforms={"a": crop}).train_dataloader()
    crop.size = T.CenterCrop(4).size
    list(loader)
    assert load_epochs(shards, {"a": T.CenterCrop(8)}, fields=None)[0][0]["image"].shape == (4, 8, 8, 3)


def test_only_functions_declared_pure_are_cached(shards, tmp_path):
    calls = str(tmp_path / "calls")

    def count_calls(declare, step):
        def brighten(image):
            with open(calls, "a") as file:  # noqa: PTH123
                file.write(".")
            image += step
            return image[:8]

        (tmp_path / "calls").write_text("")
        transforms = {"a": T.SimpleTransform({"image": declare(brighten)})}
        for batch in load_epochs(shards, transforms)[1]:
            assert_same(batch["image"][0].numpy(), create_members(int(batch["__key__"][0]))["image.npy.gz"][:8] + step)
        return len((tmp_path / "calls").read_text())

    assert [
        count_calls(lambda function: function, 1),
        count_calls(T.pure, 1),
        count_calls(T.pure, 1),
        count_calls(T.pure, 2),
    ] == [64, 32, 4, 32]  # 4 rows are verified.


def test_a_wrapper_of_a_pure_function_is_not_assumed_pure():
    inner = T.pure(lambda x: x)
    wrapper = functools.wraps(inner)(lambda x: inner(x) + np.random.rand())
    assert T.Map(inner).pure and not T.Map(wrapper).pure and T.Map(T.pure(wrapper)).pure


def test_a_parameter_changed_in_place_is_not_served_stale(shards, reads):
    crop = T.CenterCrop(8)
    datamodule = WebdatasetDataModule(None, shards, eval_transforms={"a": crop}, num_workers=0)
    for size in (8, 4, 4):
        crop.size = T.CenterCrop(size).size
        reads.clear()
        assert {batch["image"].shape[1] for batch in datamodule.val_dataloader()} == {size}
    assert not reads


def test_a_subclass_of_a_pure_step_is_not_assumed_pure(shards):
    class Noisy(T.CenterCrop):
        def apply(self, sample, seed):
            return {**super().apply(sample, seed), "noise": np.random.rand()}

    first, second = load_epochs(shards, {"a": Noisy(8)}, shuffle_train=False)
    assert not torch.equal(first[0]["noise"], second[0]["noise"])


def _die_in_third_write(shards):
    writev, calls = os.pwritev, []

    def write_half_and_die(descriptor, parts, start):
        if calls.append(None) or len(calls) < 3:
            return writev(descriptor, parts, start)
        writev(descriptor, [*parts[:5], b"odd"], start)
        os.kill(os.getpid(), signal.SIGKILL)

    os.pwritev = write_half_and_die
    torch.set_num_threads(1)
    load_epochs(shards, num_workers=0)


def _fill_cache(shards):
    torch.set_num_threads(1)
    load_epochs(shards, seed=os.getpid())


def test_killed_and_concurrent_writers_leave_correct_data(shards, reads):
    expected = load_epochs(shards, cache="off")
    fork = multiprocessing.get_context("fork")
    for targets, codes in (([_die_in_third_write], [-signal.SIGKILL]), ([_fill_cache, _fill_cache], [0, 0])):
        jobs = [fork.Process(target=target, args=(shards,)) for target in targets]
        for job in jobs:
            job.start()
        assert [job.join() or job.exitcode for job in jobs] == codes
    reads.clear()
    assert_same(load_epochs(shards), expected)
    assert not reads


def test_a_full_disk_only_stops_writes(shards, monkeypatch, caplog):
    def raise_error(descriptor, parts, start):
        os.pwrite(descriptor, b"some", start)
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = load_epochs(shards, cache="off")
    monkeypatch.setattr(os, "pwritev", raise_error)
    assert_same(load_epochs(shards), expected)
    assert "No space left" in caplog.text


@pytest.mark.parametrize("damage", ["truncated", "zeros"])
def test_rows_lost_in_a_power_failure_are_recomputed(shards, cache_dir, reads, monkeypatch, damage):
    expected = load_epochs(shards)
    with list_data_files(cache_dir)[0].open("r+b") as file:
        file.seek(200_000)
        file.truncate() if damage == "truncated" else file.write(bytes(4096))
    monkeypatch.setattr(store, "_get_boot_id", lambda: 1)
    reads.clear()
    assert_same(load_epochs(shards), expected)
    assert 0 < len(reads) <= 16


@given(
    st.lists(
        st.dictionaries(
            st.sampled_from("abc"),
            hnp.arrays(
                hnp.integer_dtypes(endianness="=") | hnp.boolean_dtypes(), hnp.array_shapes(min_dims=0, min_side=0)
            )
            | hnp.arrays(np.uint8, (3, 701), elements=st.sampled_from([0, 1, 255]))
            | hnp.arrays(np.int16, 1500).map(lambda array: torch.from_numpy(array)[::2])
            | hnp.integer_dtypes(endianness="=").flatmap(hnp.from_dtype)
            | st.integers()
            | st.text()
            | st.binary()
            | st.booleans()
            | st.lists(st.none(), max_size=2),
        ).map(lambda sample: {"__key__": "k", **sample}),
        min_size=1,
        max_size=5,
    )
)
def test_any_samples_round_trip(samples):
    with tempfile.TemporaryDirectory() as directory:
        cache = FieldStore(Path(directory) / "entry", 10, "test")
        slots = np.arange(len(samples)) + 2
        cache.write_rows(slots, ColumnBatch.from_samples(samples))
        assert_same(read_samples(cache, slots[::-1].copy()), samples[::-1])
        assert read_samples(cache, np.array([0, 9])) == []


def test_scalars_keep_their_types_across_layouts(tmp_path):
    columns = [np.float16([0.5, -2]), np.uint64([2**63, 1]), np.bool_([0, 1]), np.ones((2, 3)), torch.arange(2)]
    cache, samples = FieldStore(tmp_path / "entry", 10, "test"), []
    for rows, column in zip(np.arange(10).reshape(5, 2), columns, strict=True):
        cache.write_rows(rows, batch := ColumnBatch({"value": column}))
        samples += batch
    for row_count in (4, 8, 10):
        assert_same(read_samples(cache, np.arange(row_count)), samples[:row_count])


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint8])
@pytest.mark.parametrize("lengths", [[4099] * 4, [4099, 5000, 0, 4096]], ids=["uniform", "ragged"])
def test_masks_of_any_value_become_bits_beside_arrays_that_are_not_masks(tmp_path, dtype, lengths):
    rng = np.random.default_rng(0)
    choices = [[0, 1], [0, 200], [0], [0, -0.0, 1] if dtype is np.float32 else [0, 1, 3]]
    arrays = [rng.choice(values, length).astype(dtype) for values, length in zip(choices, lengths, strict=True)]
    cache = FieldStore(tmp_path / "entry", 4, "test")
    cache.write_rows(np.arange(4), ColumnBatch({"mask": arrays}))
    assert [sample["mask"].tobytes() for sample in read_samples(cache, np.arange(4))] == [
        array.tobytes() for array in arrays
    ]
    assert (tmp_path / "entry/data").stat().st_size < arrays[3].nbytes + 2200


def create_strided_members(number):
    stream = io.BytesIO()
    torch.save(torch.arange(6.0).reshape(2, 3).T, stream)
    return {
        "mask.npy": (create_image(number, 60, 80)[None, ..., :1] > 99).astype(np.uint8),
        "transposed.pt": stream.getvalue(),
    }


def apply_to(field, function, **options):
    return T.SimpleTransform({field: function}, **options)


def get_strides(tensor):
    return torch.tensor(tensor.stride())


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([apply_to("transposed", get_strides)], {}),
        (
            [
                apply_to("mask", preprocessing.MaskToTensor()),
                apply_to("mask", preprocessing.OrigCenterCrop()),
                apply_to("mask", get_strides),
            ],
            {},
        ),
        ([T.Map(lambda s: s | {"target": s["mask"]}, pure=True), apply_to("mask", lambda mask: mask.__iadd__(1))], {}),
        (
            [
                apply_to("mask", lambda mask: torch.tensor(mask).to_sparse(), pure=True),
                apply_to("mask", torch.Tensor.to_dense),
            ],
            {},
        ),
        (
            [apply_to("mask", lambda masks: masks - 1, batch_transform=True)],
            {"collate": Pad({"mask": -1}), "dtypes": {"mask": "int32"}},
        ),
    ],
    ids=["stored strides", "a crop's strides", "one array in two fields", "a sparse tensor", "a wider pad value"],
)
def test_inputs_of_user_code_do_not_depend_on_the_cache(tmp_path, steps, options):
    shards = write_shards(tmp_path, [8], create_strided_members)
    options = {"transforms": dict(zip("abc", steps, strict=False)), "fields": "mask", "num_workers": 0, **options}
    assert_same(load_epochs(shards, **options), load_epochs(shards, cache="off", **options))


def test_a_sample_does_not_reference_its_batch(tmp_path):
    datamodule = WebdatasetDataModule(write_shards(tmp_path, [8], create_strided_members), batch_size=4, num_workers=0)
    for _ in range(2):
        assert [sample["mask"].base for sample in datamodule.train_data_iterator()] == [None] * 8


def test_caching_works_without_sendfile(shards, reads, monkeypatch):
    def raise_error(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "sendfile", raise_error)
    load_epochs(shards, create_transforms(T.Resize([300, 300], masks="mask")), num_workers=0)
    assert len(reads) == 32


def overwrite_preserving_times(path):
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2)
        file.write(bytes(status.st_size // 8))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CORRUPTIONS = {
    "emptied": lambda path: os.truncate(path, 0),
    "truncated": lambda path: os.truncate(path, path.stat().st_size * 2 // 3),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "randomized": lambda path: path.write_bytes(np.random.default_rng(0).bytes(path.stat().st_size)),
    "partly zeroed": overwrite_preserving_times,
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_any_file_that_is_corrupted_between_runs_is_recomputed(shards, cache_dir, corruption):
    expected = load_epochs(shards, num_workers=0)
    for pattern in ("data", "slots", "*.layout"):
        CORRUPTIONS[corruption](next(cache_dir.glob(f"samples/*/{pattern}")))
        assert_same(load_epochs(shards, num_workers=0), expected)


@pytest.mark.parametrize("names", [["data"], ["slots"], ["data", "slots"]])
def test_files_that_are_swapped_between_entries_are_not_served(shards, cache_dir, names):
    def load_both():
        resizes = (T.Resize([48, 64], interpolation, masks="mask") for interpolation in ("bilinear", "bicubic"))
        return [load_epochs(shards, create_transforms(resize), num_workers=0) for resize in resizes]

    expected = load_both()
    for name in names:
        first, second = cache_dir.glob(f"samples/*/{name}")
        first.rename(cache_dir / name), second.rename(first), (cache_dir / name).rename(second)
    assert_same(load_both(), expected)


def _truncate_between_epochs(shards, cache_dir):
    torch.set_num_threads(1)
    loader = WebdatasetDataModule(None, shards, batch_size=4, eval_transforms=create_transforms()).val_dataloader()
    expected = list(loader)
    for corruption in ("truncated", "emptied"):
        assert_same(list(loader), expected)
        CORRUPTIONS[corruption](*list_data_files(cache_dir))
        assert_same(list(loader), expected)


def test_truncation_between_epochs_is_recomputed(shards, cache_dir):
    # In a process of its own, since reading past the end of a mapped file raises SIGBUS.
    job = multiprocessing.get_context("fork").Process(target=_truncate_between_epochs, args=(shards, cache_dir))
    job.start()
    job.join()
    assert job.exitcode == 0
