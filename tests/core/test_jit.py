import os
import subprocess
import sys

from tests.support.tars import write_shards

BESIDE_FFCV = """
import sys, numba, numpy
from ocldata.sources.shards import ShardSource
numba.uint8[::1].mutable = False  # What starting an FFCV loader does.
print([sample["number"] for sample in ShardSource(sys.argv[1]).read(numpy.arange(2), ("number",))])
"""


def test_kernels_work_in_a_process_that_also_runs_ffcv(tmp_path):
    command = [sys.executable, "-c", BESIDE_FFCV, write_shards(tmp_path, [2])]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "[0, 1]\n"


KERNEL_MODULE = """
from ocldata.core.jit import kernel
increment = kernel("int64(int64)")(lambda value: value + 1)
print(increment(1))
"""


def test_kernels_are_cached_when_neither_the_package_nor_home_is_writable(tmp_path):
    (tmp_path / "module.py").write_text(KERNEL_MODULE)
    (tmp_path / "__pycache__").touch()  # Unlike permissions, this also stops root.
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"HOME": os.devnull, "TMPDIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, tmp_path / "module.py"], env=environment) == b"2\n"
    assert list(tmp_path.glob("ocldata-*/kernels/*/*.nbc"))
