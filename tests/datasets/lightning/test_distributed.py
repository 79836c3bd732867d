"""Two real processes on gloo see and log what a single process does."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.support import ranks

pytestmark = pytest.mark.filterwarnings("ignore")

ROOT = Path(__file__).parents[3]


def run_commands(executable, commands, directory):
    """Run Python commands concurrently, each with a cache of its own, as on separate machines."""
    with ExitStack() as stack:
        processes = []
        for node, command in enumerate(commands):
            variables = {"OCLDATA_CACHE": str(directory / f"cache{node}"), "OMP_NUM_THREADS": "1"}
            if sys.platform == "linux":
                variables["GLOO_SOCKET_IFNAME"] = "lo"
            arguments = [executable, *map(str, command)]
            processes.append(subprocess.Popen(arguments, cwd=ROOT, env=os.environ | variables, start_new_session=True))
            stack.callback(terminate_process_group, processes[-1])
        assert [process.wait(180) for process in processes] == [0] * len(commands)


def terminate_process_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The shards, with a single process's results beside them."""
    directory = tmp_path_factory.mktemp("data")
    ranks.write_data(directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OCLDATA_CACHE", str(directory / "cache"))
        patch.delenv("PL_GLOBAL_SEED", raising=False)
        ranks.run_scenarios(directory, directory)
    return directory


@pytest.fixture(scope="module", params=["devices", "torchrun"])
def results(request, data, tmp_path_factory, warm_python):
    directory = tmp_path_factory.mktemp(request.param)
    namespace = "lightning.pytorch" if request.param == "torchrun" else "pytorch_lightning"
    script = ["-m", "tests.support.ranks", data, directory, namespace, "ddp"]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
    ]
    nodes = [[*torchrun, f"--node-rank={node}", *script, 1, 2] for node in range(2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PL_GLOBAL_SEED", raising=False)
        run_commands(warm_python, nodes if request.param == "torchrun" else [[*script, 2, 1]], directory)
    return directory


def read_reports(directory, name):
    return [json.loads(path.read_text()) for path in sorted(directory.glob(f"{name}.?.json"))]


def flatten_batches(batches):
    return [number for batch in batches for number in batch]


def get_global_batches(reports):
    return [
        flatten_batches(rank_batches) for rank_batches in zip(*(report["train"] for report in reports), strict=True)
    ]


def get_evaluated_numbers(reports):
    return sorted(number for report in reports for batch in report["eval"] for number in batch)


def assert_equals_single_process(data, results, name):
    (single,), reports = read_reports(data, name), read_reports(results, name)
    assert len(reports) == 2 and get_global_batches(reports) == single["train"]
    for report in reports:
        assert all(report["eval"]), "a step was given an empty batch"
        assert report["weight"] == pytest.approx(single["weight"], rel=1e-5)
        assert report["scores"][-2:] == [pytest.approx(scores, rel=1e-5) for scores in single["scores"][-2:]]
        assert len(report["scores"][-1]) >= 12


@pytest.mark.parametrize("name", ["21", "1", "one each", "two loaders", "test", "direct"])
def test_batches_weights_and_metrics_equal_one_process(data, results, name):
    assert_equals_single_process(data, results, name)


@pytest.mark.parametrize("name", ["1 32-true", "1 bf16-true", "3 32-true"])
def test_slot_model_scores_equal_one_process(data, results, name):
    if results.name.startswith("torchrun"):
        pytest.skip("The shipped models use pytorch_lightning.")
    (single,) = read_reports(data, f"slots {name}")
    assert len(single) == 7 and read_reports(results, f"slots {name}") == [pytest.approx(single, rel=1e-5)] * 2


def test_spawned_ranks_equal_one_process(data, tmp_path, warm_python):
    command = ["-m", "tests.support.ranks", data, tmp_path, "pytorch_lightning", "ddp_spawn", 2, 1]
    run_commands(warm_python, [command], tmp_path)
    assert_equals_single_process(data, tmp_path, "21")


def test_one_process_logs_the_true_values(data):
    (single,) = read_reports(data, "21")
    scores, scale = single["scores"][-1], 1 + single["weight"]
    assert scores["max"] - scores["mean"] == pytest.approx(10 * scale, rel=1e-4)
    assert scores["sum"] == pytest.approx(21 * scores["metric"])
    assert sorted(int(number) for batch in single["train"][:6] for number in batch) == [n for n in range(31) if n % 5]


@pytest.mark.parametrize("name", ["skip", "poisson"])
def test_ranks_stay_synchronized_with_uneven_and_empty_batches(data, results, name):
    (single,), reports = read_reports(data, name), read_reports(results, name)
    assert get_global_batches(reports) == single["train"]
    assert get_evaluated_numbers(reports) == get_evaluated_numbers([single]) and all(
        all(report["eval"]) for report in reports
    )
    assert reports[0]["scores"] == reports[1]["scores"]


def test_streaming_transforms_stop_training_together_and_drain_evaluation(data, results):
    reports = read_reports(results, "streaming")
    first_epoch = flatten_batches(get_global_batches(reports)[:5])
    assert len(set(first_epoch)) == 20
    kept = [number for number in range(100, 121) if number % 7]
    assert sorted(set(get_evaluated_numbers(reports))) == kept and all(all(report["eval"]) for report in reports)
    scores, scale = reports[1]["scores"][-1], 1 + reports[1]["weight"]
    assert scores["max"] - scores["mean"] == pytest.approx((120 - sum(kept) / len(kept)) * scale, rel=1e-4)


@pytest.mark.parametrize("name", ["1", "streaming", "poisson"])
def test_tensor_parallel_ranks_get_the_same_batches_and_exact_metrics(data, results, name):
    (single,), (first, second) = read_reports(data, f"{name} (1, 1)"), read_reports(results, f"{name} (1, 2)")
    assert first == second and first["eval"] == single["eval"]
    assert first["train"] == single["train"] or name == "poisson"  # Its draws are unseeded.
    assert first["scores"][-2:] == [pytest.approx(scores, rel=1e-5) for scores in single["scores"][-2:]]


@pytest.mark.parametrize("name", ["1", "streaming"])
def test_fsdp_evaluation_is_exact_when_a_rank_has_no_samples(data, results, name):
    (single,), reports = read_reports(data, f"{name} (1, 1)"), read_reports(results, f"{name} (2, 1)")
    assert len(reports[0]["eval"]) != len(reports[1]["eval"])
    assert set(get_evaluated_numbers(reports)) == set(get_evaluated_numbers([single]))
    for report in reports:
        assert report["scores"][-2:] == [pytest.approx(scores, rel=1e-5) for scores in single["scores"][-2:]]


def test_checkpoints_move_between_one_and_two_ranks(data, results, tmp_path):
    expected = flatten_batches(read_reports(data, "21")[0]["train"])
    ranks.resume_training(data, tmp_path, results / "stopped.ckpt")
    for saved, resumed in ((data, results), (results, tmp_path)):
        assert (
            flatten_batches(
                get_global_batches(read_reports(saved, "stopped"))
                + get_global_batches(read_reports(resumed, "resumed"))
            )
            == expected
        )
        assert len(read_reports(resumed, "resumed")[0]["scores"]) == 2


def test_loader_created_before_the_process_group_is_refused_except_under_torchrun(results):
    if results.name.startswith("torchrun"):
        assert get_evaluated_numbers(read_reports(results, "early")) == list(range(100, 121))
    else:
        assert "Give the Trainer the datamodule" in (results / "error.txt").read_text()
