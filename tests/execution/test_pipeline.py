import threading
from dataclasses import replace

import pytest
import torch

from ocldata.execution.pipeline import Pipeline
from ocldata.execution.transfer import DeviceTransfer
from ocldata.loading import build_loader
from ocldata.sources.shards import ShardSource
from tests.support.tars import write_shards


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_threads_select_the_loaders_gpu_before_they_transfer(tmp_path, monkeypatch, executor):
    def record_device(self, batch):
        devices.append(getattr(current, "device", None))
        return batch

    devices, current, gpu = [], threading.local(), torch.device("cuda", 3)
    loader = build_loader(ShardSource(write_shards(tmp_path, [8])), batch_size=1, executor=executor)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(current, "device", device))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(DeviceTransfer, "convert_batch", record_device)
    pipeline = Pipeline(replace(loader.plan, device=gpu))
    list(pipeline.iterate_batches(loader.batch_sampler.iterate_requests(0, 0)))
    pipeline.close()
    assert devices == [gpu] * 8
