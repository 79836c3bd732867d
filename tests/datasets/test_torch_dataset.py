import os
import pickle
import random
from contextlib import closing

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

import ocldata
from ocldata import TorchDataModule
from ocldata.errors import ConfigError, DataError, SampleError
from ocldata.transforms import Filter, Normalize, Resize, SimpleTransform


class FunctionDataset:
    def __init__(self, function, length=12):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class NoisyDataset(FunctionDataset):
    """Draws from a generator of its own, and from the global ones only for some items."""

    def __init__(self):
        self.length, self.rng = 12, None

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng()
        draws = [random.random(), np.random.rand(), torch.rand(()).item()] if index % 5 == 4 else [0.0] * 3
        return {"noise": np.array([self.rng.random(), *draws])}


def collect(loader, field):
    pairs = (pair for batch in loader for pair in zip(batch["__key__"], batch[field], strict=True))
    return {key: np.asarray(value).tolist() for key, value in pairs}


def create_datamodule(dataset, **options):
    return TorchDataModule(dataset, dataset, **{"batch_size": 4, "num_workers": 0, **options})


def test_draws_belong_to_the_sample_and_the_epoch():
    state = torch.get_rng_state()
    datamodule = create_datamodule(NoisyDataset())
    loader = datamodule.train_dataloader()
    first, second = collect(loader, "noise"), collect(loader, "noise")
    assert torch.equal(state, torch.get_rng_state())
    assert len({number for epoch in (first, second) for row in epoch.values() for number in row} - {0}) == 2 * (12 + 6)
    for options in ({"num_workers": 2, "batch_size": 3}, {"batch_size": 12}, {"executor": "threads", "num_workers": 1}):
        other = create_datamodule(NoisyDataset(), **options).train_dataloader()
        assert [collect(other, "noise"), collect(other, "noise")] == [first, second]
    assert datamodule.get_sample("train", "9", epoch=1)["noise"].tolist() == second["9"]
    assert collect(datamodule.val_dataloader(), "noise") == collect(datamodule.val_dataloader(), "noise")


def test_a_seed_that_is_only_read_belongs_to_the_sample():
    dataset = FunctionDataset(lambda index: {"seed": torch.initial_seed() % 2**62})
    seeds = collect(create_datamodule(dataset).train_dataloader(), "seed")
    assert len(set(seeds.values())) == 12
    assert collect(create_datamodule(dataset, batch_size=3).train_dataloader(), "seed") == seeds


def test_workers_open_their_own_files_and_see_edits():
    class LazyDataset(FunctionDataset):
        def __getitem__(self, index):
            self.opened_by = getattr(self, "opened_by", os.getpid())
            return {"value": self.function[index], "process": self.opened_by}

    dataset = LazyDataset([0] * 12)
    loader = create_datamodule(dataset, num_workers=1).train_dataloader()
    assert os.getpid() not in collect(loader, "process").values()
    dataset.function[5] = 1
    assert collect(loader, "value")["5"] == 1
    dataset.length = 11
    with pytest.raises(DataError, match="length of train_dataset changed from 12 to 11"):
        next(iter(loader))


def test_kept_items_are_not_mutated():
    def mutate(value):
        value = value["inner"] if isinstance(value, dict) else value
        value[0] += 1
        return torch.as_tensor(value)[0]

    items = [
        {"tensor": torch.zeros(2), "ragged": torch.zeros(n), "array": np.zeros(2), "nested": {"inner": [0]}}
        for n in range(1, 5)
    ]
    transforms = {field: SimpleTransform({field: mutate}) for field in items[0]}
    loader = create_datamodule(items, train_transforms=transforms).train_dataloader()
    for batch in [*loader, *loader]:
        assert all(batch[field].tolist() == [1] * 4 for field in transforms)
    assert not any(item["tensor"].any() or item["ragged"].any() or item["array"].any() for item in items)


def test_errors_name_the_index_and_can_be_skipped():
    dataset = FunctionDataset(lambda index: (1 / (index % 7), index))
    with pytest.raises(SampleError, match=r"val_dataset \(FunctionDataset\), index 7: .*ZeroDivisionError"):
        list(create_datamodule(dataset, field_names=["x", "y"], val_subset={"skip": 1}).val_dataloader())
    loader = create_datamodule(dataset, field_names=["x", "y"], on_error="skip").val_dataloader()
    assert list(collect(loader, "y").values()) == [index for index in range(12) if index % 7] and loader.skipped == 2


def test_invalid_datasets_and_field_names():
    with pytest.raises(ConfigError, match="train_dataset is an IterableDataset"):
        TorchDataModule(type("Stream", (IterableDataset,), {"__iter__": iter})())
    with pytest.raises(ConfigError, match="must have __len__"):
        TorchDataModule("data/train")
    with pytest.raises(ConfigError, match="tuple with 2 values, but field_names has 0"):
        TorchDataModule([(1, 2)], batch_size=1).train_dataloader()


def test_getitems_is_used_only_if_it_returns_the_items():
    class BatchedDataset(FunctionDataset):
        def __getitems__(self, indices):
            sizes.append(len(indices))
            return list(map(self.function, indices))

    class CollatingDataset(FunctionDataset):
        def __getitems__(self, indices):
            return {"x": torch.tensor(indices)}

    sizes = []
    for dataset_type in (BatchedDataset, CollatingDataset):
        loader = create_datamodule(dataset_type(lambda index: {"x": index})).val_dataloader()
        assert collect(loader, "x") == {str(index): index for index in range(12)}
    assert max(sizes) == 4


def test_filters_subsets_joins_and_changed_subsets(tmp_path):
    pytest.importorskip("pyarrow")
    (tmp_path / "side.csv").write_text("__key__,square\n" + "".join(f"{n},{n * n}\n" for n in range(20)))
    dataset = TensorDataset(torch.arange(20))
    transforms = {"even": Filter(lambda number: number % 2 == 0, "number")}
    options = {"field_names": "number", "fields": ["square"], "joins": [{"path": tmp_path / "side.csv"}]}
    datamodule = create_datamodule(dataset, eval_transforms=transforms, val_subset={"skip": 4}, **options)
    loader = pickle.loads(pickle.dumps(create_datamodule(dataset, **options))).val_dataloader()
    assert len(loader) == 5 and len(loader := datamodule.val_dataloader()) == 2
    assert collect(loader, "square") == {str(n): n * n for n in range(4, 20, 2)}
    first, second = (create_datamodule(Subset(dataset, range(n, n + 8)), field_names="x") for n in (0, 1))
    with pytest.raises(DataError, match="load_weights"):
        second.train_dataloader().load_state_dict(first.train_dataloader().state_dict())


def test_image_folder_from_yaml_equals_torchvision(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (8, 10, 12, 3), np.uint8)):
        (directory := tmp_path / "images" / ("cat" if index < 6 else "dog")).mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(pixels).save(directory / f"{index}.png")
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset/pets.yaml").write_text(
        "defaults: [base_torch, _self_]\nfield_names: [image, label]\nnum_workers: 0\n"
        f"val_dataset: {{_target_: torchvision.datasets.ImageFolder, root: {tmp_path}/images}}\n"
    )
    datamodule, expected = (
        ocldata.load_datamodule("pets", config_dir=tmp_path),
        torchvision.datasets.ImageFolder(tmp_path / "images"),
    )
    (batch,) = datamodule.val_dataloader()
    assert np.array_equal(batch["image"], [np.asarray(image) for image, _ in expected])
    assert batch["label"].tolist() == expected.targets and datamodule.class_names == ["cat", "dog"]
    gray = [{"image": PIL.Image.new(mode, (9, 9), 1)} for mode in ("L", "1")]
    (batch,) = create_datamodule(gray, eval_transforms={"a": Resize(4), "b": Normalize()}).val_dataloader()
    assert batch["image"].shape == (2, 1, 4, 4)


@pytest.mark.parametrize("is_saved", [False, True])
def test_hugging_face_dataset_equals_its_items(tmp_path, is_saved):
    datasets = pytest.importorskip("datasets")
    images = [PIL.Image.new("RGB", (4, 3), (index, 0, 9)) for index in range(10)]
    columns = {"image": images, "label": [index % 2 for index in range(10)], "ids": [[n, n + 1] for n in range(10)]}
    columns["text"] = list(map(str, range(10)))
    dataset = datasets.Dataset.from_dict(columns).cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    if is_saved:
        dataset.save_to_disk(tmp_path / "saved")
        dataset = datasets.load_from_disk(tmp_path / "saved")
    shuffled = dataset.shuffle(seed=0).select(range(7))
    doubled = shuffled.with_transform(lambda rows: {"label": [2 * label for label in rows["label"]]})
    variants = [(dataset, True), (shuffled, True), (dataset.select(range(3, 9)), True), (doubled, False)]
    for variant, is_columnar in [*variants, (shuffled.with_format(columns=["ids"]), True)]:
        datamodule = create_datamodule(variant)
        loader = datamodule.val_dataloader()
        assert ("__getitem__" not in str(loader.plan)) == is_columnar and datamodule.class_names == ["no", "yes"]
        assert set(next(iter(loader))) == {"__key__", "batch_size", *variant[0]}
        for field in variant[0]:
            assert collect(loader, field) == {str(i): np.asarray(row[field]).tolist() for i, row in enumerate(variant)}


def write_squares(path):
    path.write_text("id,square\n" + "".join(f"{number},{number**2}\n" for number in range(12)))
    return [{"path": path, "key": "id"}]


def test_hugging_face_dataset_is_joined_on_the_values_of_its_items(tmp_path):
    datasets, joins = pytest.importorskip("datasets"), write_squares(tmp_path / "side.csv")
    complete = datasets.Dataset.from_dict({"id": range(12)})
    shuffled = complete.shuffle(seed=0)
    without_nulls = datasets.Dataset.from_dict({"id": [None, 5, 3]}).filter(lambda row: row["id"] is not None)
    halved = shuffled.with_transform(lambda rows: {"id": [number // 2 for number in rows["id"]]})
    for variant in (shuffled, complete.select(range(3, 9)), without_nulls, shuffled.with_format("torch"), halved):
        datamodule = create_datamodule(variant, joins=joins)
        expected = {str(index): int(row["id"]) ** 2 for index, row in enumerate(variant)}
        assert collect(datamodule.val_dataloader(), "square") == expected
        assert datamodule.get_sample("val", "1")["square"] == expected["1"]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_items_are_joined_on_their_field_and_on_a_joined_one(tmp_path, num_workers):
    pytest.importorskip("pyarrow")
    (tmp_path / "names.csv").write_text("square,name\n" + "".join(f"{n * n},root {n}\n" for n in range(12)))
    joins = [*write_squares(tmp_path / "side.csv"), {"path": tmp_path / "names.csv", "key": "square"}]
    dataset = FunctionDataset(lambda index: {"id": torch.tensor(11 - index // 2)})
    with closing(create_datamodule(dataset, joins=joins, num_workers=num_workers)) as datamodule:
        assert collect(loader := datamodule.val_dataloader(), "name") == {
            str(n): f"root {11 - n // 2}" for n in range(12)
        }
    expected = {"__key__": "2", "id": 10, "square": 100}
    assert next(loader.plan.source.read(np.array([2]), ("id", "square"))) == expected  # As `ocldata bench` does.


def test_a_join_key_matches_a_field_with_another_spelling(tmp_path):
    pytest.importorskip("pyarrow")
    dataset = FunctionDataset(lambda index: {"ID": 11 - index})
    loader = create_datamodule(dataset, joins=write_squares(tmp_path / "side.csv")).val_dataloader()
    assert collect(loader, "square") == {str(n): (11 - n) ** 2 for n in range(12)}


def test_dotted_fields_select_filter_and_weight_items():
    dataset = FunctionDataset(lambda index: {"meta": {"width": 10 + index, "weight": index % 2}, "label": 0})
    transforms = {"narrow": Filter(lambda width: width < 18, "meta.width")}
    datamodule = create_datamodule(
        dataset, eval_transforms=transforms, sampling="weighted", sampling_field="meta.weight"
    )
    assert len(loader := datamodule.val_dataloader()) == 2 and "meta" not in next(iter(loader))
    assert collect(loader, "meta.width") == {str(index): 10 + index for index in range(8)}
    assert next(loader.plan.source.read(np.array([2]), ("meta.width",))) == {"__key__": "2", "meta.width": 12}
    assert {int(key) % 2 for key in collect(datamodule.train_dataloader(), "label")} == {1}
    with pytest.raises(SampleError, match=r"(?s)index 0.*Did you mean 'width'"):
        list(create_datamodule(dataset, fields=["meta.widht"]).val_dataloader())


@pytest.mark.parametrize("format_type", [None, "torch"])
def test_resuming_on_another_hugging_face_selection_is_refused(format_type):
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"id": range(24)}).with_format(format_type)
    for select in (dataset.shuffle, lambda start: dataset.select(range(start, start + 12))):
        first, same, other = (create_datamodule(select(number)).train_dataloader() for number in (0, 0, 1))
        next(iter(first))
        same.load_state_dict(first.state_dict())
        with pytest.raises(DataError, match="load_weights"):
            other.load_state_dict(first.state_dict())
