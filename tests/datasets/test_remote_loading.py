"""Remote shards through the datamodule."""

import re
from collections import Counter

import pytest

from ocldata.datasets.webdataset import WebdatasetDataModule
from ocldata.io import retries
from ocldata.sources.shards import publish_index
from ocldata.transforms import Map
from tests.support.servers import fail_in_each_way, measure_downloads, serve
from tests.support.tars import write_shards

SHARD_COUNT, SAMPLES_EACH, SHARD_SIZE = 40, 16, 20480
ALL_NUMBERS = list(range(SHARD_COUNT * SAMPLES_EACH))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("published")
    publish_index(write_shards(directory, [SAMPLES_EACH] * SHARD_COUNT))
    assert (directory / "shard-000000.tar").stat().st_size == SHARD_SIZE
    return directory


def collect_numbers(loader):
    return [number for batch in loader for number in batch["number"].tolist()]


def return_sample(sample):
    return sample


@pytest.mark.parametrize("workers", ["none", "threads", "processes"])
def test_every_sample_arrives_once_within_a_small_budget(directory, monkeypatch, workers):
    monkeypatch.setattr(retries, "INITIAL_BACKOFF_SECONDS", 0.0005)
    monkeypatch.setenv("OCLDATA_DOWNLOAD_LIMIT", str(16 * SHARD_SIZE))
    download_sizes = []

    def inject_failures(*request):
        download_sizes.append(measure_downloads())
        return fail_in_each_way(*request)

    transforms = {"own": Map(return_sample, ("number",), False)} if workers == "processes" else None
    with serve(directory, inject_failures) as server:
        options = {"train_transforms": transforms, "num_workers": 0 if workers == "none" else 2, "cache": "off"}
        datamodule = WebdatasetDataModule(server.url, batch_size=8, **options)
        numbers = collect_numbers(datamodule.train_dataloader())
        datamodule.close()
        assert sorted(numbers) == ALL_NUMBERS != numbers
        assert (
            sum(server.count_downloads().values()) - 3 * SHARD_COUNT <= 1.25 * SHARD_COUNT
        )  # Three failures for each.
    assert max(download_sizes) <= 16 * SHARD_SIZE


@pytest.mark.parametrize("executor", ["inline", "processes"])
def test_a_limit_below_the_lanes_gives_one_warning_with_a_sufficient_limit(tmp_path, monkeypatch, caplog, executor):
    publish_index(write_shards(tmp_path, [32] * 16, lambda number: {"number.cls": number, "padding.bin": bytes(6000)}))

    def run_epoch(limit):
        monkeypatch.setenv("OCLDATA_CACHE", str(tmp_path / f"cache-{limit}"))
        monkeypatch.setenv("OCLDATA_DOWNLOAD_LIMIT", limit)
        with serve(tmp_path) as server:
            options = {"download_lanes": 4, "executor": executor, "cache": "off", "fields": ["number"]}
            datamodule = WebdatasetDataModule(server.url, batch_size=16, **options)
            numbers = collect_numbers(datamodule.train_dataloader())
            datamodule.close()
            return numbers, sum(server.count_downloads().values())

    numbers, download_count = run_epoch("600K")  # Two shards.
    (limit,) = re.findall(r"Set OCLDATA_DOWNLOAD_LIMIT to (\d+M)", caplog.text)
    assert download_count > 2 * 16
    caplog.clear()
    assert run_epoch(limit) == (numbers, 16) and not caplog.text


def test_the_first_batch_waits_for_its_own_shards_only(directory):
    with serve(directory) as server:
        first = next(iter(WebdatasetDataModule(server.url, batch_size=8, num_workers=0).train_dataloader()))
        assert len(server.count_downloads()) <= 16
    assert len(first["number"]) == 8


def test_each_node_downloads_about_its_share(directory, tmp_path, monkeypatch):
    seen = Counter()
    for rank in (0, 1):
        for name, value in {"RANK": rank, "WORLD_SIZE": 2, "OCLDATA_CACHE": tmp_path / f"node{rank}"}.items():
            monkeypatch.setenv(name, str(value))
        with serve(directory) as server:
            seen.update(
                collect_numbers(WebdatasetDataModule(server.url, batch_size=8, num_workers=0).train_dataloader())
            )
            assert sum(server.count_downloads().values()) <= SHARD_COUNT // 2 + 4
    assert seen == Counter(ALL_NUMBERS)
