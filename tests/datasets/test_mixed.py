from collections import Counter

import numpy as np
import pytest

from ocldata import WebdatasetDataModule
from ocldata import transforms as T
from ocldata.datasets import MixedDataModule
from ocldata.errors import ConfigError, DataError
from tests.support.batches import assert_same, concatenate_rank_batches, create_image, create_rank_loaders, get_keys
from tests.support.tars import write_shards


@pytest.fixture
def create_mixture(tmp_path):
    large = write_shards(tmp_path / "large", [50, 40], lambda n: {"image.npy": create_image(n)})
    small = write_shards(tmp_path / "small", [7], lambda n: {"picture.npy": create_image(n, 9, 9)}, first=1000)
    chain = {"b": T.RandomCrop(8), "c": T.Normalize()}
    renaming = {"a": T.Rename({"picture": "image"}), **chain}

    def create_mixture(weights=None, **options):
        datasets = {
            "large": WebdatasetDataModule(large, large, train_transforms=chain, eval_transforms=chain),
            "small": WebdatasetDataModule(small, small, train_transforms=renaming, eval_transforms=renaming),
        }
        weights = weights or {"large": 3, "small": 1}
        return MixedDataModule(datasets, weights, **{"epoch_size": 60, "global_batch_size": 6, **options})

    return create_mixture


def test_epochs_follow_the_weights_and_use_every_sample_before_any_repeats(create_mixture):
    loader = create_mixture().train_dataloader()
    batches = list(loader) + list(loader)
    assert len(loader) == 10
    assert Counter(name for batch in batches[:10] for name in batch["__dataset__"]) == {"large": 45, "small": 15}
    counts = Counter(map(int, get_keys(batches)))
    assert {counts[n] for n in range(90)} == {1} and {counts[n] for n in range(1000, 1007)} == {4, 5}
    assert sum(len(set(batch["__dataset__"])) == 2 for batch in batches) > 10


def test_ranks_workers_and_resume_change_nothing(create_mixture, monkeypatch):
    reference = create_mixture(num_workers=0).train_dataloader()
    expected = list(reference) + list(reference)
    interrupted = create_mixture().train_dataloader()
    next(iter(interrupted))
    loaders = create_rank_loaders(monkeypatch, 2, lambda: create_mixture().train_dataloader())
    for loader in loaders:
        loader.load_state_dict(interrupted.state_dict())
    assert_same(concatenate_rank_batches(loaders) + concatenate_rank_batches(loaders), expected[1:])
    with pytest.raises(DataError, match="the mixture changed"):
        create_mixture({"large": 1, "small": 1}).train_dataloader().load_state_dict(interrupted.state_dict())


def test_a_long_epoch_keeps_the_ratio_throughout(create_mixture):
    loader = create_mixture(epoch_size=4200, global_batch_size=1050).train_dataloader()
    assert [batch["__dataset__"].count("small") for batch in loader] == pytest.approx([262.5] * 4, abs=1)


def test_evaluation_goes_through_each_dataset_once(create_mixture):
    assert list(map(int, get_keys(create_mixture().val_dataloader()))) == [*range(90), *range(1000, 1007)]


def test_poisson_sampling_takes_a_mixture_that_holds_each_sample_once(create_mixture):
    loader = create_mixture({"large": 90, "small": 7}, epoch_size=None, sampling="poisson", seed=0).train_dataloader()
    batches = [batch for _ in range(20) for batch in loader]
    assert all(len(set(batch["__key__"])) == batch["batch_size"] for batch in batches)
    assert len(set(get_keys(batches))) == 97 and len(get_keys(batches)) / len(batches) == pytest.approx(6, abs=0.4)


def test_invalid_options_are_rejected(create_mixture):
    with pytest.raises(ConfigError, match="Did you mean 'small'"):
        create_mixture({"large": 1, "smal": 1})
    with pytest.raises((ConfigError, TypeError), match="cache"):
        create_mixture(cache="off")
    with pytest.raises(ConfigError, match="a mixture with weights"):
        create_mixture(sampling="poisson").train_dataloader()


def test_each_clip_is_decoded_by_one_process(tmp_path):
    def record_call(video):
        with (tmp_path / "decoded").open("a") as file:
            file.write(f"{video[0]}\n")
        return video

    def create_mixture(workers):
        datasets = {
            "stills": WebdatasetDataModule(stills),
            "clips": WebdatasetDataModule(clips, train_transforms=chain),
        }
        return MixedDataModule(datasets, batch_size=4, num_workers=workers).train_dataloader()

    clips = write_shards(tmp_path / "clips", [6], lambda n: {"video.npy": np.arange(8) + 8 * n})
    stills = write_shards(tmp_path / "stills", [16], lambda n: {"video.npy": np.int64(-n)})
    chain = {"a": T.SimpleTransform({"video": record_call}), "b": T.SampleSlices(-1, "video")}
    expected, loader = list(create_mixture(0)), create_mixture(2)
    (tmp_path / "decoded").unlink()
    assert_same(list(loader), expected)
    assert len((tmp_path / "decoded").read_text().split()) == 6
