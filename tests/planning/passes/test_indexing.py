"""Filters, expansions and streaming transforms."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from ocldata import WebdatasetDataModule
from ocldata import transforms as T
from ocldata.errors import ConfigError, DataError, SampleError
from ocldata.sampling.distributed import DistributedContext
from tests.support.batches import assert_same, concatenate_rank_batches, create_image, create_rank_loaders, get_keys
from tests.support.tars import write_shards


@pytest.fixture
def numbers(tmp_path):
    return write_shards(tmp_path / "numbers", [10, 20], lambda n: {"number.cls": n, "image.npy": create_image(n)})


def create_clip(number):
    return np.stack([np.full((4, 4, 3), (number, frame, 0), np.uint8) for frame in range(4 + number % 3)])


@pytest.fixture
def clips(tmp_path):
    return write_shards(tmp_path / "clips", [25, 15], lambda n: {"video.npy.gz": create_clip(n), "number.cls": n})


def create_loader(shards, transforms, batch_size=4, **options):
    return WebdatasetDataModule(shards, None, None, batch_size, None, transforms, **options).train_dataloader()


def test_a_filter_is_indexed_from_only_its_fields(tmp_path):
    shards = write_shards(
        tmp_path, [24], lambda n: {"number.cls": n, "image.npy": create_image(n) if n % 2 else b"cut"}
    )
    loader = create_loader(shards, {"a": T.Resize(4), "b": T.Filter(lambda n: n % 2, "number")})
    assert len(loader) == 3 and sorted(map(int, get_keys(loader))) == list(range(1, 24, 2))


def test_predicate_results_are_not_cached(numbers):
    for limit in (8, 20):
        assert len(create_loader(numbers, {"a": T.Filter(lambda n, limit=limit: n < limit, "number")})) == limit // 4


def test_a_filter_on_a_field_that_a_map_creates_is_indexed(numbers):
    def annotate(sample):
        return {**sample, "even": sample["number"] % 2 == 0, "noise": random.random()}

    loader = create_loader(numbers, {"a": T.Map(annotate, "number"), "b": T.Filter(bool, "even")}, 5)
    assert len(loader) == 3 and sorted(map(int, get_keys(loader))) == list(range(0, 30, 2))


@pytest.mark.parametrize(
    "first",
    [T.RandomCrop(1), T.Map(lambda sample: {**sample, "image": np.random.randint(256, size=(1, 1, 1))}, "image")],
)
def test_a_filter_after_a_random_step_runs_on_the_stream(numbers, first):
    loader = create_loader(numbers, {"a": first, "b": T.Filter(lambda image: image[0, 0, 0] > 128, "image")}, 1)
    with pytest.raises(TypeError, match=r"'b' .* runs on a stream"):
        len(loader)
    epochs = [list(loader) for _ in range(2)]
    assert all(batch["image"][0, 0, 0, 0] > 128 for epoch in epochs for batch in epoch)
    assert set(get_keys(epochs[0])) != set(get_keys(epochs[1]))


def test_a_missing_field_lists_those_that_exist(numbers):
    with pytest.raises(SampleError, match=r"key '\d+': transform 'a': field 'imgae' is missing.*fields: image, number"):
        list(create_loader(numbers, {"a": T.Normalize("imgae")}))


def test_batch_transforms_run_after_all_sample_transforms(numbers):
    transforms = {
        "a": T.SimpleTransform({"number": lambda n: n - n.min(), "image": lambda i: i.mean((1, 2, 3))}, True),
        "b": T.SimpleTransform({"number": lambda n: 2 * n}),
        "c": None,
        "d": T.Normalize(mean=0, std=1),
    }
    for batch in create_loader(numbers, transforms):
        stored = torch.tensor(list(map(int, batch["__key__"])))
        assert_same(batch["number"], 2 * (stored - stored.min()))
        np.testing.assert_allclose(batch["image"], [create_image(n).mean() / 255 for n in stored.tolist()], rtol=1e-5)


EXPANSIONS = {
    "all frames": ({"a": T.SampleSlices(-1, ["video"], shuffle_buffer_size=40)}, 199),
    "each epoch": ({"a": T.SampleSlices(2, ["video"], per_epoch=True), "b": T.RandomCrop(4, images="video")}, 80),
    "nested": ({"a": T.SplitConsecutive(2, ["video"]), "b": T.SampleSlices(-1, ["video"])}, 186),
    "filtered": (
        {
            "a": T.Filter(lambda n: n < 30, "number"),
            "b": T.SampleSlices(-1, ["video"]),
            "c": T.Filter(lambda frame: frame[0, 0, 1] < 2, "video"),
        },
        60,
    ),
}


@pytest.mark.parametrize("name", EXPANSIONS)
def test_expansions_keep_lengths_ranks_and_resume_exact(clips, monkeypatch, name):
    transforms, size = EXPANSIONS[name]
    single_batches = list(create_loader(clips, transforms, 1, cache="off", num_workers=0))
    assert len(single_batches) == len(set(get_keys(single_batches))) == size
    for batch in single_batches:
        number, *parts = map(int, batch["__key__"][0].split("_"))
        assert batch["video"][0, 0, 0].tolist() == [number, parts[-1] + 2 * sum(parts[:-1]), 0]

    reference = create_loader(clips, transforms, 6, cache="off", num_workers=0)
    expected = [list(reference), list(reference)]
    loaders = create_rank_loaders(monkeypatch, 2, lambda: create_loader(clips, transforms, 3))
    assert len(loaders[0]) == size // 6
    assert_same([concatenate_rank_batches(loaders), concatenate_rank_batches(loaders)], expected)

    interrupted, resumed = create_loader(clips, transforms, 6), create_loader(clips, transforms, 6)
    next(iter(interrupted))
    resumed.load_state_dict(interrupted.state_dict())
    assert_same(list(resumed), expected[0][1:])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_clip_is_processed_once_an_epoch(clips, tmp_path, workers):
    def record_call(sample):
        with (tmp_path / "calls").open("a") as file:
            print(sample["__key__"], file=file)
        return sample

    def increment_frame(frame):
        frame += 1
        return frame

    transforms = {
        "a": T.Map(record_call),
        "b": T.SampleSlices(4, ["video"], shuffle_buffer_size=40),
        "c": T.SimpleTransform({"video": increment_frame}),
    }
    loader = create_loader(clips, transforms, 8, num_workers=workers)
    batches = list(loader) + list(loader)
    assert Counter((tmp_path / "calls").read_text().split()) == {str(number): 2 for number in range(40)}
    assert all((batch["video"][..., 2] == 1).all() for batch in batches) and len(batches) == 40
    assert np.mean([len({key.split("_")[0] for key in batch["__key__"]}) for batch in batches]) > 5


class Repeat(T.Transform):
    fields = ("number",)

    def __call__(self, samples):
        for sample in samples:
            for _ in range(sample["number"] % 3):
                yield {**sample, "noise": random.random()}


def test_a_streaming_transform_has_no_length_and_resumes_only_between_epochs(numbers):
    def create_streaming_loader(workers):
        return create_loader(
            numbers, {"a": Repeat(), "b": T.DuplicateFields({"noise": "copy"})}, 5, num_workers=workers
        )

    loader, other, state = create_streaming_loader(0), create_streaming_loader(2), random.getstate()
    first = list(loader)
    assert random.getstate() == state and Counter(get_keys(first)) == {str(n): n % 3 for n in range(30) if n % 3}
    assert all(torch.equal(batch["noise"], batch["copy"]) for batch in first)
    other.load_state_dict(loader.state_dict())
    assert_same(list(other), list(loader))
    next(iter(loader))
    with pytest.raises(ConfigError, match="middle of an epoch, because transform 'a'"):
        other.load_state_dict(loader.state_dict())


def test_an_error_in_a_streaming_transform_names_it(numbers):
    class Unbounded(T.Transform):
        def __call__(self, samples):
            while True:
                yield next(samples)

    with pytest.raises(DataError, match="transform 'unbounded'"):
        list(create_loader(numbers, {"unbounded": Unbounded()}))


def increment_shared(samples):
    for sample in samples:
        sample["shared"] += 1
        yield sample


class Increment(T.Transform):
    fields = "shared"

    def __call__(self, samples):
        return increment_shared(samples)


@pytest.mark.parametrize("cache", ["auto", "off"])
@pytest.mark.parametrize(
    ("last", "collate"), [(Increment(), None), (None, lambda s: default_collate(list(increment_shared(s))))]
)
def test_mutating_an_expanded_sample_does_not_change_the_others(tmp_path, cache, last, collate):
    shards = write_shards(tmp_path, [2], lambda n: {"video.npy": np.zeros((3, 2)), "stored.npy": np.zeros(2)})
    transforms = {"a": T.DuplicateFields({"stored": "shared"}), "b": T.SampleSlices(-1, ["video"]), "c": last}
    loader = create_loader(shards, transforms, 6, num_workers=0, cache=cache, collate=collate)
    assert [batch["shared"].tolist() for _ in range(2) for batch in loader] == [[[1, 1]] * 6] * 2


def test_a_new_loader_follows_a_predicate_that_has_changed(numbers):
    limit = 10
    transforms = {"a": T.Filter(lambda number: number < limit, ["number"])}
    datamodule = WebdatasetDataModule(numbers, batch_size=1, train_transforms=transforms)
    assert len(datamodule.train_dataloader()) == 10
    limit = 20
    assert len(datamodule.train_dataloader()) == 20


@pytest.mark.parametrize("step", [T.Filter(bool, ["numbr"]), T.SimpleTransform({"numbr": abs})])
def test_skipping_every_sample_reports_the_cause(numbers, step):
    with pytest.raises(DataError, match="field 'numbr' is missing"):
        list(create_loader(numbers, {"a": step}, num_workers=0, on_error="skip"))


def test_a_field_missing_in_a_streaming_transform_lists_those_that_exist(numbers):
    with pytest.raises(DataError, match=r"'shared'.*key '\d+', with: __key__, number"):
        list(create_loader(numbers, {"a": Increment()}, fields="number"))


def test_a_drained_rank_gets_empty_batches_from_any_collate(numbers, monkeypatch):
    rank_counts = iter([2, 1, 0])
    monkeypatch.setattr(DistributedContext, "count_ranks", lambda self, condition: next(rank_counts))

    def collate_pair(samples):
        return torch.tensor([sample["number"] for sample in samples]), [sample["__key__"] for sample in samples]

    datamodule = WebdatasetDataModule(None, numbers, None, 30, eval_transforms={"a": Repeat()}, collate=collate_pair)
    assert [tuple(map(len, batch)) for batch in datamodule.val_dataloader()] == [(30, 30), (0, 0)]


def create_random_predicates():
    generator, calls = np.random.default_rng(0), itertools.count()
    return {
        "random": lambda number: random.random() < 0.5,
        "numpy": lambda number: np.random.rand() < 0.999,
        "torch": lambda number: number < 20 or torch.rand(()) < 0.5,
        "owned": lambda number: generator.random() < 0.999,
        "entropy": lambda number: np.random.default_rng().random() < 0.5,
        "counter": lambda number: next(calls) % 7,
    }


@pytest.mark.parametrize("name", create_random_predicates())
def test_a_random_predicate_is_refused(numbers, name):
    with pytest.raises(ConfigError, match=r"'a' is random.*subset.*sampling: weighted"):
        create_loader(numbers, {"a": T.Filter(create_random_predicates()[name], "number")})


def test_a_predicate_that_seeds_a_generator_from_the_sample_is_accepted(numbers):
    def is_selected(number):
        return random.Random(number).random() < 0.5

    loader = create_loader(numbers, {"a": T.Filter(is_selected, "number")}, 1)
    assert sorted(map(int, get_keys(loader))) == list(filter(is_selected, range(30)))
