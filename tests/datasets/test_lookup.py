"""`get_sample`, `class_names`, representations and signatures."""

import importlib.metadata
import inspect
from pathlib import Path

import numpy as np
import pytest

import ocldata
from ocldata import MixedDataModule, ShardWriter, TorchDataModule, WebdatasetDataModule
from ocldata.transforms import Filter, RandomResizedCrop, SampleSlices, SimpleTransform
from tests.support.training import DropSevenths, add_jitter


@pytest.fixture
def shards(tmp_path):
    with ShardWriter(tmp_path / "train") as writer:
        for number in range(12):
            frames = np.arange(3) + 10 * number
            writer.write({"__key__": f"clip{number}", "number.npy": np.array(number), "frames.npy": frames})
    return tmp_path / "train"


def create_datamodule(shards, **transforms):
    return WebdatasetDataModule(shards, batch_size=2, num_workers=0, train_transforms=transforms)


def test_get_sample_equals_the_first_epoch_and_moves_no_loader(shards):
    datamodule = create_datamodule(
        shards, a=Filter(lambda n: n != 1, "number"), b=SimpleTransform({"number": add_jitter})
    )
    loader = datamodule.train_dataloader()
    samples = [datamodule.get_sample("train", index) for index in range(11)]
    assert [sample["__key__"] for sample in samples] == [f"clip{n}" for n in range(12) if n != 1]
    assert loader.state_dict()["epoch"] == loader.state_dict()["position"] == 0
    for batch in loader:
        assert [datamodule.get_sample("train", key)["number"] for key in batch["__key__"]] == batch["number"].tolist()
    assert datamodule.get_sample("train", -1) == samples[-1]
    with pytest.raises(KeyError, match="'clip1'"):
        datamodule.get_sample("train", "clip1")
    with pytest.raises(IndexError, match="11 samples"):
        datamodule.get_sample("train", 11)
    with pytest.raises(ValueError, match="no val split"):
        datamodule.get_sample("val", 0)
    datamodule.train_transforms = {"a": DropSevenths()}
    assert datamodule.get_sample("train", 6)["__key__"] == datamodule.get_sample("train", "clip8")["__key__"] == "clip8"


def test_get_sample_after_an_expansion_and_in_a_mixture(shards):
    frames = create_datamodule(shards, a=SampleSlices(-1, ["frames"]))
    for sample in frames.train_data_iterator():
        assert frames.get_sample("train", sample["__key__"])["frames"] == sample["frames"]
    mixture = MixedDataModule({"clips": create_datamodule(shards), "frames": frames}, num_workers=0)
    sample = mixture.get_sample("train", 12 + 4)
    assert (sample["__dataset__"], sample["frames"] // 10) == ("frames", 1)
    assert mixture.get_sample("train", sample["__key__"]) == sample
    assert mixture.get_sample("train", "clip2")["__dataset__"] == "clips"
    assert "48 samples" in str(mixture) and "datasets.frames: WebdatasetDataModule" in str(mixture)


def test_class_names_of_prepared_shards(shards):
    prepared = Path(__file__).parents[1] / "golden/recorded/prepared_classes/folder"
    names = WebdatasetDataModule(prepared / "train").class_names
    assert len(names) > 1 and all(f'"{name}"' in (prepared / "prepared.json").read_text() for name in names)
    assert WebdatasetDataModule(shards).class_names is None


def test_print_fetches_nothing_and_hides_credentials(shards, tmp_path):
    command = f"pipe:touch {tmp_path}/fetched --password=hunter22"
    transforms = {"t10_crop": RandomResizedCrop(8), "t20_jitter": SimpleTransform({"number": add_jitter})}
    datamodule = WebdatasetDataModule(shards, command, tmp_path / "absent", eval_transforms=transforms, batch_size=2)
    loader, text = datamodule.train_dataloader(), str(datamodule)
    assert "12 samples; fields: frames, number" in text and "unavailable: Shard" in text
    assert "t10_crop: RandomResizedCrop(size=" in text and "add_jitter" in text
    absent = ocldata.DirectoryDataModule(tmp_path / "absent")
    assert "unavailable" in str(absent) and "absent" in repr(absent)
    assert datamodule.class_names is None and not (tmp_path / "fetched").exists()
    assert "hunter22" not in text + repr([datamodule, loader, loader.plan, loader.spec])
    assert "train split, 6 batches" in repr(loader) and "12 rows" in repr(loader.plan)


def test_signatures_and_version():
    assert {"field_names", "batch_size", "joins"} <= inspect.signature(TorchDataModule).parameters.keys()
    with pytest.raises(TypeError, match=r"'batchsize'\. Did you mean 'batch_size'"):
        WebdatasetDataModule("train", batchsize=2)
    assert ocldata.__version__ == importlib.metadata.version("ocldata")
