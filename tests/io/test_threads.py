import signal
import subprocess
import sys

import pytest

from ocldata.io.threads import map_in_daemon_threads
from tests.support.servers import serve
from tests.support.tars import write_shards


def test_results_and_errors_arrive_in_order():
    results = map_in_daemon_threads(lambda divisor: 12 // divisor, [1, 2, 3, 0, 4], 3)
    assert [next(results) for _ in range(3)] == [12, 6, 4]
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize(("command", "stalled_method"), [("index", "HEAD"), ("inspect", "GET"), ("verify", "GET")])
def test_ctrl_c_exits_while_a_server_stalls(tmp_path, command, stalled_method):
    write_shards(tmp_path, [1, 1])

    def stall(method, path, _):
        if method == stalled_method and path.endswith(".tar"):
            server.stalled.set()
            server.resume.wait()
            return "drop"

    with serve(tmp_path, stall) as server:
        process = subprocess.Popen([sys.executable, "-m", "ocldata", command, server.url])
        try:
            assert server.stalled.wait(120)
            process.send_signal(signal.SIGINT)
            assert process.wait(50) == 130
        finally:
            process.kill()
