"""The cores and file systems that this process can use, within a container's limits."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "cifs", "smb", "afs", "9p", "virtiofs", "lustre", "gpfs", "beegfs", "ceph"),
    *("glusterfs", "panfs", "wekafs", "pvfs", "ocfs2", "gfs2", "fuse."),
)


def count_usable_cores(ranks_on_node: int = 1) -> int:
    """The cores that one of the node's ranks may use."""
    cores = os.process_cpu_count() or 1
    for quota, period in _read_cpu_quotas():
        cores = min(cores, -(-quota // period))
    if (own := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdigit() and "TORCHELASTIC_RUN_ID" not in os.environ:
        return min(cores, int(own))
    return max(cores // ranks_on_node, 1)


def choose_worker_count(num_workers: int | str, ranks_on_node: int = 1) -> int:
    """Resolve the option `num_workers`, which is a count or "auto"."""
    if num_workers != "auto":
        return int(num_workers)
    cores = count_usable_cores(ranks_on_node)
    return min(cores - (cores > 4), 16)  # Where there are enough, one core is left to the training loop.


def _read_cpu_quotas() -> Iterator[tuple[int, int]]:
    """Yield the quota and period of this process's cgroup (v1 or v2), and of each ancestor that sets a limit."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = _CGROUP_ROOT / ("cpu" if controllers else "") / path.lstrip("/")
        for directory in (group, *group.parents):
            with suppress(OSError, ValueError):  # Without a limit, the quota is "max" in v2 and -1 in v1.
                quota, period = map(int, " ".join((directory / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota, period


def is_on_network(path: Path) -> bool:
    path = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    # Of several mounts at one path, the last is visible.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if innermost is None or innermost.fstype == "fuse.fuse-overlayfs":
        return False
    return innermost.fstype.startswith(_NETWORK_FILE_SYSTEMS)
