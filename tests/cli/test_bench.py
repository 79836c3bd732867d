import os

import numpy as np
import pytest

from ocldata.cli.reports import epochs
from ocldata.transforms import Transform
from tests.support.commands import create_step_config, run_command, split_rows, write_config, write_mixture
from tests.support.servers import serve
from tests.support.tars import write_shards

SEEN = []


def record_label(label):
    SEEN.append(label)
    return label


class KeepEvenLabels(Transform):
    fields = ("label",)

    def __call__(self, samples):
        return (sample for sample in samples if sample["label"] % 2 == 0)


@pytest.fixture
def shards(tmp_path):
    return write_shards(
        tmp_path / "shards", [6, 6], lambda n: {"image.npy": np.full((3, 9, 9, 3), n, np.uint8), "label.cls": n}
    )


@pytest.fixture
def bench(tmp_path, shards, capsys):
    def run_bench(transforms, *arguments, **keys):
        config = write_config(tmp_path, **{"train_shards": shards, **keys}, train_transforms=transforms, batch_size=2)
        return run_command(capsys, "bench", *config, *arguments)

    return run_bench


def parse_stages(output):
    """Whether each stage ran in the first epoch and in later ones."""
    table = output.partition("on one core")[2].partition("\n\n")[0]
    return {name: (first != "-", later != "-") for name, first, later in split_rows(table)[1:]}


def test_rates_stages_and_the_end_of_the_cached_part(bench):
    transforms = {
        "a": create_step_config("Resize", size=8),
        "b": create_step_config("RandomCrop", size=4),
        "c": create_step_config("Normalize"),
    }
    output = bench(transforms, "dataset.num_workers=2")
    assert output.startswith("train: 12 samples, batches of 2, 2 workers\nBefore the first epoch: index")
    rates = {
        row[0]: float(row[1].replace(",", "")) for row in split_rows(output) if row[0].endswith(("epoch", "epochs"))
    }
    assert rates["first epoch"] > 0 and rates["later epochs"] > 0
    assert "threads" in output
    once, always = ["read", "decode", "a"], ["b", "c", "cache", "overhead", "collate", "transfer", "total"]
    assert parse_stages(output) == dict.fromkeys(once, (True, False)) | dict.fromkeys(always, (True, True))
    assert "The cache ends before b: it is random." in output
    assert "for 12 samples." in output


def test_the_first_epoch_is_always_uncached_and_leaves_no_samples(bench, cache_dir):
    for _ in range(2):
        SEEN.clear()
        function = {"_target_": "hydra.utils.get_method", "path": f"{__name__}.record_label"}
        output = bench({"a": create_step_config("SimpleTransform", transforms={"label": function})}, "--samples", 4)
        assert "4 of 12 stored samples" in output
        assert "The cache ends before a: is_deterministic=False" in output
        assert parse_stages(output)["decode"] == (True, False)
        assert set(SEEN) == {0, 1, 2, 3}
        assert os.environ["OCLDATA_CACHE"] == str(cache_dir)
        assert not [*cache_dir.glob("samples/*"), *cache_dir.glob("bench/*")]


def test_remote_shards_are_downloaded_once_over_two_runs(bench, tmp_path):
    with serve(tmp_path / "shards") as server:
        for _ in range(2):
            bench({}, train_shards=server.url + "/shard-00000{0..1}.tar")
        assert server.count_downloads() == {"shard-000000.tar": 1, "shard-000001.tar": 1}


def test_slices_streaming_and_batch_transforms_are_timed(bench):
    transforms = {
        "a": create_step_config("SampleSlices", fields=["image"], n_slices_per_input=2),
        "b": create_step_config(f"{__name__}.KeepEvenLabels"),
        "c": create_step_config("DuplicateFields", mapping={"label": "copy"}, batch_transform=True),
    }
    output = bench(transforms, "--all")
    assert [parse_stages(output)[name] for name in ("a", "b+collate+c")] == [(True, False), (True, True)]
    assert "b is a streaming transform" in output


def test_batch_transform_is_timed(bench):
    output = bench({"a": create_step_config("DuplicateFields", mapping={"label": "copy"}, batch_transform=True)})
    assert list(parse_stages(output))[-4:] == ["collate", "a", "transfer", "total"]


def test_cache_off_and_a_subset(bench):
    output = bench({}, "--samples", 4, cache="off", train_subset={"skip": 2, "fraction": 0.8})
    assert "4 of 8 stored samples" in output
    assert parse_stages(output)["decode"] == (True, True)
    assert "Nothing is cached: cache=off." in output


def test_the_default_sample_is_sized_by_what_is_cached(bench, monkeypatch):
    monkeypatch.setattr(epochs, "_MIN_ROW_COUNT", 1)
    monkeypatch.setattr(epochs, "_TARGET_BYTES", 9 * (3 * 90 * 90 * 3))
    assert "9 of 12 stored samples" in bench({"a": create_step_config("Resize", size=90)})


def test_mixture(tmp_path, shards, capsys):
    for name in "ab":
        write_config(tmp_path, name, train_shards=shards)
    output = run_command(capsys, "bench", *write_mixture(tmp_path, "ab", batch_size=2), "--samples", 2)
    assert "4 of 24 stored samples" in output
    assert "\na:\n" in output and "\nb:\n" in output


def test_a_failure_leaves_no_temporary_cache(bench, cache_dir):
    with pytest.raises(SystemExit, match="too small for a crop"):
        bench({"a": create_step_config("RandomCrop", size=99)})
    assert not list(cache_dir.glob("bench/*"))
