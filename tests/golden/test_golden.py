"""Batches equal those of release eaaf59c, and the files that it wrote still load. See record.py."""

import json
import logging
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from tests.golden import stored_formats
from tests.golden.digests import summarize_epoch
from tests.golden.inputs import write_inputs
from tests.golden.scenarios import RECORDED_DIRECTORY, RESUMED_SCENARIO_NAMES, SCENARIOS


def load_recording(name):
    def add_tolerance(entry):
        if "weighted_mean" in entry:
            entry["weighted_mean"] = pytest.approx(entry["weighted_mean"], rel=1e-6)
        return entry

    return json.loads((RECORDED_DIRECTORY / name).read_text(), object_hook=add_tolerance)


BATCHES, STATES, STORED_FORMATS = map(load_recording, ("batches.json", "states.json", "stored_formats.json"))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("golden"))


def assert_epochs_equal(actual, expected, context):
    assert actual.keys() == expected.keys()
    for epoch in expected:
        assert actual[epoch] == expected[epoch], f"{epoch}, {context}"


def assert_scenario_matches(name, root, num_workers):
    if name.startswith("torchvision_v2") and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("torchvision v2 rounds resized uint8 images differently without AVX2")
    for cache_state in ("cold cache", "warm cache"):
        assert_epochs_equal(SCENARIOS[name].run(root, num_workers), BATCHES[name], cache_state)


@pytest.mark.parametrize("name", SCENARIOS)
def test_batches_match_release(name, root):
    assert_scenario_matches(name, root, num_workers=0)


@pytest.mark.parametrize(
    "name",
    [
        "segmentation_chain",
        "compressed",
        "nested_expansions_with_random_steps",
        "table_images",
        "mixture_of_source_kinds",
        "poisson",
        "skip_decoding_errors",
        "torchvision_v2",
        "batch_transform_after_normalize",
        "streaming_transform",
    ],
)
def test_batches_match_release_with_two_workers(name, root):
    assert_scenario_matches(name, root, num_workers=2)


@pytest.mark.parametrize("name", RESUMED_SCENARIO_NAMES)
def test_version_1_state_resumes_with_recorded_batches(name, root):
    assert_epochs_equal(SCENARIOS[name].run(root, state=STATES[name]["state"]), STATES[name]["epochs"], "resumed")


def test_release_checkpoint_resumes_with_batches_of_uninterrupted_run(root):
    trainer, batches = stored_formats.fit_model(root, stored_formats.CHECKPOINT_PATH)
    assert summarize_epoch(batches) == STORED_FORMATS["checkpoint"]
    assert trainer.global_step == 12


def test_published_index_is_used_without_downloading_shards(caplog):
    requested_paths = set()

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            requested_paths.add(self.path)
            super().do_GET()

    handler = partial(Handler, directory=stored_formats.PUBLISHED_DIRECTORY)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, caplog.at_level(logging.WARNING):
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            datamodule = stored_formats.create_published_datamodule(f"http://127.0.0.1:{server.server_port}")
            loader = datamodule.train_dataloader()
            assert len(loader) == 3
            assert requested_paths == {f"/{name}.ocldata-index" for name in stored_formats.PUBLISHED_SHARDS}
            assert summarize_epoch(loader) == STORED_FORMATS["published"]
            datamodule.close()
        finally:
            server.shutdown()
    assert not caplog.records


@pytest.mark.parametrize("name", stored_formats.PREPARED_NAMES)
def test_prepared_dataset_loads_through_folder_config(name):
    assert_epochs_equal(stored_formats.summarize_prepared_dataset(name), STORED_FORMATS[name], name)
