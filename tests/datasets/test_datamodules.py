"""What a datamodule keeps track of, in a plain loop and under Lightning's tools."""

import copy
import gzip
import pickle
from itertools import islice

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.tuner import Tuner

from ocldata import ArrowDataModule, MixedDataModule, WebdatasetDataModule
from ocldata.collate import Pad
from ocldata.errors import ConfigError, OcldataError
from tests.support.batches import create_image, get_keys
from tests.support.tables import write_table
from tests.support.tars import write_shards
from tests.support.training import make_trainer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def create_datamodule(tmp_path):
    shards = write_shards(tmp_path / "data", [20], lambda n: {"image.npy": create_image(n, 4, 4 + n), "number.cls": n})
    defaults = {"batch_size": 4, "num_workers": 0, "fields": "number"}
    return lambda **options: WebdatasetDataModule(shards, **defaults | options)


def collect_resumed_keys(create_datamodule, datamodule):
    later = create_datamodule()
    later.load_state_dict(datamodule.state_dict())
    return get_keys(later.train_dataloader())


@pytest.mark.parametrize(("before", "peeked", "after"), [(1, 1, 0), (3, 2, 0), (0, 1, 2), (1, 1, 2)])
def test_a_peek_through_another_loader_is_not_saved(create_datamodule, before, peeked, after):
    datamodule = create_datamodule()
    batches = iter(datamodule.train_dataloader())
    list(islice(batches, before))
    list(islice(datamodule.train_dataloader(), peeked))
    list(islice(batches, after))
    assert collect_resumed_keys(create_datamodule, datamodule) == get_keys(batches)
    assert datamodule.state_dict()["position"] == 0


def test_an_open_peek_iterator_is_not_saved(create_datamodule):
    datamodule, reference = create_datamodule(), create_datamodule().train_dataloader()
    next(held := iter(datamodule.train_dataloader()))
    list(islice(datamodule.train_dataloader(), 2))
    list(reference)
    assert collect_resumed_keys(create_datamodule, datamodule) == get_keys(reference)[8:]
    held.close()


def test_closing_stops_every_loader(create_datamodule):
    datamodule = create_datamodule(num_workers=2)
    next(batches := iter(datamodule.train_dataloader()))
    datamodule.train_dataloader()
    datamodule.close()
    with pytest.raises(RuntimeError, match=r"or by close\(\)"):
        next(batches)


def test_a_used_datamodule_can_be_copied_and_pickled(create_datamodule):
    datamodule = create_datamodule()
    list(datamodule.train_dataloader())
    other = pickle.loads(pickle.dumps(copy.deepcopy(datamodule)))
    assert get_keys(other.train_dataloader()) == get_keys(datamodule.train_dataloader())


def test_a_split_can_be_set_later(create_datamodule, tmp_path):
    datamodule = create_datamodule()
    datamodule.val_shards, datamodule.train_shards = write_shards(tmp_path / "val", [2], first=50), None
    assert get_keys(datamodule.val_dataloader()) == ["50", "51"]
    with pytest.raises(ConfigError, match="no train split"):
        datamodule.train_dataloader()
    tables = ArrowDataModule(write_table(tmp_path / "a", {"x": [1, 2]}), None, None, 2)
    tables.train_dataloader()
    tables.train_files = write_table(tmp_path / "b", {"x": [3, 3]})
    assert next(iter(tables.train_dataloader()))["x"].tolist() == [3, 3]


def test_arguments_that_are_not_mappings_are_rejected(create_datamodule):
    for name in ("decode", "val_subset"):
        with pytest.raises(ConfigError, match=f"{name} must be a mapping"):
            create_datamodule(**{name: 5})


def test_a_mixture_adopts_the_options_of_its_datasets(create_datamodule):
    def create_mixture(first, second, **options):
        return MixedDataModule(
            {"a": create_datamodule(**first), "b": create_datamodule(**second)}, batch_size=4, num_workers=0, **options
        )

    padded = [{"fields": "image", "collate": Pad(lengths="image")} for _ in range(2)]
    assert next(iter(create_mixture(*padded).train_dataloader()))["image_length"].tolist() == [4] * 4
    casts = {"dtypes": {"number": "int8"}}, {"dtypes": {"number": "int16"}}
    assert (
        next(iter(create_mixture(*casts, dtypes={"number": "int32"}).train_dataloader()))["number"].dtype == torch.int32
    )
    for first, second, message in [
        (*casts, "differ in dtypes.number"),
        ({"collate": "pad"}, {"collate": "sparse"}, "differ in their collate"),
        ({"sampling": "poisson"}, {}, "sampling: poisson on the mixture"),
        ({}, {"fields": ["number", "imge"]}, "datasets.b.fields .*'imge'"),
        ({"decode": {"imge": "labels"}}, {}, "datasets.a.decode .*'imge'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            create_mixture(first, second).train_dataloader()


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.lr, self.seen = torch.nn.Parameter(torch.ones(())), 0.1, []

    def training_step(self, batch):
        self.seen.append(batch["__key__"])
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def collect_fit_keys(*data, **options):
    make_trainer(max_epochs=3, **options).fit(model := Model(), *data)
    return model.seen


def test_the_learning_rate_finder_does_not_advance_the_loader(create_datamodule, tmp_path):
    model, datamodule, trainer = Model(), create_datamodule(), make_trainer(max_epochs=3, default_root_dir=tmp_path)
    assert Tuner(trainer).lr_find(model, datamodule=datamodule, num_training=7).results["loss"]
    model.seen = []
    trainer.fit(model, datamodule)
    assert model.seen == collect_fit_keys(create_datamodule())


def test_overfitting_repeats_the_same_batches(create_datamodule):
    first = [["0", "1", "2", "3"]] * 3
    assert collect_fit_keys(create_datamodule(), overfit_batches=1) == first
    assert collect_fit_keys(create_datamodule(shuffle_train=False).train_dataloader(), overfit_batches=1) == first
    mixture = MixedDataModule({"a": create_datamodule(), "b": create_datamodule()}, batch_size=4)
    assert collect_fit_keys(mixture, overfit_batches=1) == first
    with pytest.raises(ConfigError, match="shuffle_train=False"):
        collect_fit_keys(create_datamodule().train_dataloader(), overfit_batches=1)


def test_edited_allow_pickle_applies_to_fetched_shards(tmp_path):
    write_shards(tmp_path / "data", [2], lambda number: {"value.pkl": pickle.dumps(number)})
    shard = tmp_path / "shard.tar.gz"
    shard.write_bytes(gzip.compress((tmp_path / "data/shard-000000.tar").read_bytes()))
    datamodule = WebdatasetDataModule(val_shards=shard, num_workers=0, allow_pickle=True)
    assert next(iter(datamodule.val_dataloader()))["value"].tolist() == [0, 1]
    datamodule.allow_pickle = False
    with pytest.raises(OcldataError, match="allow_pickle"):
        list(datamodule.val_dataloader())


def test_unique_keys_are_checked_again_after_shards_are_edited(create_datamodule, tmp_path):
    datamodule = create_datamodule(unique_keys=True)
    datamodule.train_dataloader()
    datamodule.val_shards = write_shards(tmp_path / "val", [1], lambda number: {"number.cls": number})
    with pytest.raises(OcldataError, match="Key '0' is in both"):
        datamodule.val_dataloader()
