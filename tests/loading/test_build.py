"""`build_loader`, and the interfaces that users implement: sources, operators and samplers."""

import pickle
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from ocldata import transforms as T
from ocldata.errors import ConfigError, SampleError
from ocldata.loading import DatasetSpec, Mixture, build_loader
from ocldata.operators import ColumnBatch, Operator
from ocldata.options import DatasetConfig
from ocldata.sampling import ArrayPermutation, BatchSampler, DistributedContext, register_sampler
from ocldata.sampling.batch_sampler import SAMPLERS
from ocldata.sources.base import Source
from ocldata.sources.shards import ShardSource
from tests.support.batches import assert_same, concatenate_rank_batches, create_image, get_keys
from tests.support.generators import OwnedGenerators
from tests.support.tars import write_shards


class ArraySource(Source):
    fields = ("image", "number")

    def __init__(self, size=24):
        self.arrays = {"image": np.stack([create_image(n) for n in range(size)]), "number": np.arange(size)}

    def __len__(self):
        return len(self.arrays["number"])

    def read_rows(self, rows, fields):
        return ColumnBatch({field: self.arrays[field][rows] for field in fields})


class AddSeed(Operator):
    fields = ("number",)
    random = releases_gil = True
    mutates_input = uses_global_rng = False

    def apply_batch(self, batch, seeds):
        number = batch["number"].to_numpy()
        if (number == 30).any():
            raise ValueError("thirty")
        return batch.with_columns({"noisy": number + seeds / 2**64})


@pytest.fixture
def source(tmp_path):
    return ShardSource(write_shards(tmp_path, [24], lambda n: {"image.npy": create_image(n), "number.cls": n}))


@pytest.mark.usefixtures("warm_subprocesses")
def test_build_loader_does_not_import_lightning(tmp_path):
    script = """
import sys
from ocldata.loading import build_loader
from ocldata.sources.shards import ShardSource
from ocldata.transforms import SimpleTransform
transforms = {"a": SimpleTransform({"number": abs})}
(batch,) = build_loader(ShardSource(sys.argv[1]), "val", eval_transforms=transforms)
assert batch["number"].tolist() == [0, 1, 2]
assert not {"lightning", "pytorch_lightning"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, write_shards(tmp_path, [3])], check=True)


def test_a_users_source_gives_the_batches_of_shards(source):
    options = {"train_transforms": {"a": T.RandomCrop(8), "b": T.Normalize()}, "fields": "number", "batch_size": 5}
    expected, loader = list(build_loader(source, **options)), build_loader(ArraySource(), **options)
    assert len(loader) == 4
    assert_same(next(iter(loader)), expected[0])
    (resumed := build_loader(ArraySource(), **options)).load_state_dict(loader.state_dict())
    assert_same(list(resumed), expected[1:])


def test_mutating_samples_or_batches_does_not_change_a_users_source():
    class ViewSource(ArraySource):
        def read_rows(self, rows, fields):
            return ColumnBatch({"image": self.arrays["image"][rows[0] : rows[-1] + 1], "number": [state] * len(rows)})

    def mutate(sample):
        sample["image"] += 1
        sample["number"]["count"] += 1
        return sample

    source, state = ViewSource(), {"count": 0}
    for transforms in ({}, {"a": T.Map(mutate)}):
        for batch in build_loader(source, "val", eval_transforms=transforms, num_workers=0):
            assert batch["number"]["count"].tolist() == [len(transforms)] * 24
            batch["image"].zero_()
    list(build_loader(source, "val", collate=lambda samples: list(map(mutate, samples)), batch_size=1, num_workers=0))
    assert state == {"count": 0}
    assert_same(source.arrays, ArraySource().arrays)


def test_a_users_operator_gets_whole_batches_in_threads(source, monkeypatch):
    def record_call(self, batch, seeds):
        calls.append((threading.current_thread(), len(batch)))
        return apply_batch(self, batch, seeds)

    calls, apply_batch = [], AddSeed.apply_batch
    monkeypatch.setattr(AddSeed, "apply_batch", record_call)
    loader = build_loader(source, train_transforms={"a": AddSeed()}, batch_size=8)
    list(loader), calls.clear()
    noise = torch.cat([batch["noisy"] - batch["number"] for batch in loader])
    assert len(noise.unique()) == 24 and 0 < noise.min() < noise.max() < 1
    assert [(thread is threading.main_thread(), size) for thread, size in calls] == [(False, 8)] * 3


def test_an_error_in_a_batched_operator_is_traced_to_its_row():
    options = {"eval_transforms": {"a": AddSeed()}, "batch_size": 8}
    with pytest.raises(SampleError, match=r"ArraySource, row 30: transform 'a': ValueError.*thirty"):
        list(build_loader(ArraySource(32), "val", **options))
    assert get_keys(build_loader(ArraySource(32), "val", on_error="skip", **options)) == [*map(str, range(30)), "31"]


def test_a_registered_sampler_keeps_ranks_and_resume_exact(source, monkeypatch):
    class DescendingSampler(BatchSampler):
        name = "descending"

        def create_permutation(self, epoch):
            return ArrayPermutation(np.roll(np.arange(self.order.size)[::-1], epoch))

    def create_loader(*context):
        return build_loader(source, sampling="descending", global_batch_size=6, context=DistributedContext(*context))

    monkeypatch.setitem(SAMPLERS, "descending", None)  # So that it is removed afterwards.
    register_sampler(DescendingSampler)
    loader = create_loader()
    assert next(iter(loader))["number"].tolist() == [23, 22, 21, 20, 19, 18]
    for rank_loader in (loaders := [create_loader(rank, 2) for rank in range(2)]):
        rank_loader.load_state_dict(loader.state_dict())
    assert get_keys(concatenate_rank_batches(loaders) + concatenate_rank_batches(loaders)) == list(
        map(str, [*range(17, -1, -1), 0, *range(23, 0, -1)])
    )


@pytest.mark.parametrize(
    "transforms",
    [
        {"a": T.Resize(16), "b": T.RandomCrop(8), "c": T.Normalize(), "d": AddSeed()},
        {"a": T.Resize(16), "b": T.Normalize(), "c": T.SimpleTransform({"image": torch.randn_like})},
        {"a": T.SimpleTransform({"image": np.random.permutation}), "b": T.SampleSlices(2, "image"), "c": AddSeed()},
        {"a": T.Normalize(), "b": T.SimpleTransform({"image": torch.randn_like}, batch_transform=True)},
    ],
    ids=["builtin", "global generator", "expansion", "batch transform"],
)
def test_all_executors_give_equal_batches(source, transforms):
    def load_epochs(**options):
        loader = build_loader(source, train_transforms=transforms, fields="number", batch_size=5, **options)
        return [list(loader), list(loader)]

    expected = load_epochs(cache="off", num_workers=0)
    for executor in ("processes", "threads", "inline", "auto"):
        assert_same(load_epochs(executor=executor), expected)


def test_the_plan_prints_as_a_table(source):
    transforms = {"t1": T.Resize(16), "t2": T.CenterCrop(8), "t3": T.RandomHorizontalFlip(), "t4": T.Normalize()}
    header, *rows, reason = str(build_loader(source, train_transforms=transforms, batch_size=4).plan).splitlines()
    assert header.split() == ["stage", "executor", "operators", "output", "cache"]
    assert " ".join(rows[0].split()) == "0 threads(2) read, decode, t1+t2 image uint8[8,8,3] disk"
    assert re.match(r"1 +threads\(2\) +t3\+t4.* image float32\[3,8,8\]$", rows[1])
    assert "collate" in rows[-2] and rows[-1].split()[1:3] == ["cpu", "transfer"]
    assert reason == "The cache ends before t3: it is random."


def test_a_weight_that_gives_no_sample_is_refused(source):
    members = dict.fromkeys("ab", DatasetSpec(source, DatasetConfig()))
    with pytest.raises(ConfigError, match=r"weights\.b=0\.001 .* epoch_size to 1001"):
        build_loader(Mixture(members, {"a": 1, "b": 0.001}))
    for weights, epoch_size, count in [({"a": 1, "b": 0.001}, 1001, 1), ({"a": 1, "b": 0}, 48, 0)]:
        (batch,) = build_loader(Mixture(members, weights, epoch_size), batch_size=epoch_size, num_workers=0)
        assert batch["__dataset__"].count("b") == count


@pytest.mark.parametrize(("options", "message"), [({"batchsize": 2}, "'batch_size'"), ({"split": "vall"}, "'val'")])
def test_unknown_arguments_are_refused(options, message):
    with pytest.raises(ConfigError, match=f"Did you mean {message}"):
        build_loader(ArraySource(), **options)


def test_sources_of_different_classes_with_one_identity_do_not_share_samples():
    class First(ArraySource):
        identity = "v1"

    class Second(First):
        def read_rows(self, rows, fields):
            return super().read_rows(23 - rows, fields)

    first, second = (next(iter(build_loader(one(), "val", batch_size=24)))["number"] for one in (First, Second))
    assert first.tolist() == second.flip(0).tolist() == list(range(24))


@pytest.mark.parametrize("owner", ["transform", "collate"])
def test_generators_that_a_stream_owns_follow_the_seed_the_epoch_and_the_rank(owner):
    class AddDraws(T.Transform):
        def __init__(self):
            self.draw = OwnedGenerators()

        def __call__(self, samples):
            return ({"draws": self.draw(0) if owner == "transform" else 0} for _ in samples)

    def load_draws(rank, seed):
        draw = OwnedGenerators()
        collate = (lambda samples: {"draws": np.array([draw(0) for _ in samples])}) if owner == "collate" else None
        options = {"train_transforms": {"a": AddDraws()}, "collate": collate, "batch_size": 4, "num_workers": 0}
        loader = build_loader(ArraySource(), context=DistributedContext(rank, 2), seed=seed, **options)
        return [value for _ in range(2) for batch in loader for value in batch["draws"].ravel().tolist()]

    draws = [load_draws(rank, seed) for rank, seed in [(0, 0), (1, 0), (0, 1)]]
    assert len(np.unique(draws)) == 3 * 2 * 12 * 5 and draws[0] == load_draws(0, 0)


def test_a_predicate_that_uses_hash_is_refused_on_ranks_without_a_process_group(monkeypatch):
    def count_batches(world_size):
        transforms = {"a": T.Filter(lambda key: hash(key) != 0.5, "__key__")}
        context = DistributedContext(0, world_size)
        return len(build_loader(ArraySource(), context=context, train_transforms=transforms, batch_size=4))

    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    assert count_batches(1) == 6
    with pytest.raises(ConfigError, match="'a' may depend on `hash`"):
        count_batches(2)
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    assert count_batches(2) == 3


def test_a_used_loader_can_be_pickled(source):
    loader = build_loader(source, batch_size=4, num_workers=1)
    list(loader)
    assert_same(list(pickle.loads(pickle.dumps(loader))), list(loader))


def test_fields_that_hold_one_column_share_no_memory():
    class CachedSource(ArraySource):
        identity = "v1"

    class CopyNumber(AddSeed):
        releases_gil = True
        mutates_input = uses_global_rng = False

        def apply_batch(self, batch, seeds):
            return batch.with_columns({"copy": batch["number"]})

    loader = build_loader(CachedSource(), batch_size=24, train_transforms={"a": CopyNumber()})
    assert all(batch["copy"].data_ptr() != batch["number"].data_ptr() for _ in range(2) for batch in loader)
