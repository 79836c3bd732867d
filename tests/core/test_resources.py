import os

import pytest

from ocldata import DummyDataModule
from ocldata.core import resources


def create_v1_files(directory, quota):
    return {f"cpu/{directory}/cpu.cfs_quota_us": quota, f"cpu/{directory}/cpu.cfs_period_us": 100_000}


@pytest.fixture
def set_cgroups(tmp_path, monkeypatch):
    """On a machine with 24 cores."""

    def write_files(membership, files):
        for name, content in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(os, "process_cpu_count", lambda: 24)
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    return write_files


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 24),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "800000 100000"}, 4),
        ("4:cpu,cpuacct:/job", create_v1_files("job", -1), 24),
        ("5:cpuset:/other\n4:cpu,cpuacct:/job\n0::/", create_v1_files("job", 600_000), 6),
        ("4:cpu,cpuacct:/docker/unmounted", create_v1_files(".", 50_000), 1),
    ],
)
def test_cgroup_quotas_limit_the_cores(set_cgroups, membership, files, expected):
    set_cgroups(membership, files)
    assert resources.count_usable_cores() == expected


def test_automatic_workers_share_the_cores_among_ranks(set_cgroups, monkeypatch):
    set_cgroups("0::/", {"cpu.max": "1600000 100000"})
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert DummyDataModule({"a": [1]}, {"a": "binary"}, num_workers="auto").train_dataloader().plan.worker_count == 7
