import multiprocessing
import os
import pickle
import random
import signal
import threading
from collections import OrderedDict
from contextlib import closing

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from ocldata import MixedDataModule, WebdatasetDataModule, cli
from ocldata import transforms as T
from ocldata.cache import features, store
from ocldata.collate import Pad
from ocldata.core.parallel import is_starting_workers
from ocldata.errors import ConfigError, DataError
from ocldata.execution.feature_extractor import copy_to_device
from ocldata.execution.features import FeatureResolver
from tests.support.encoders import CountingEncoder, assert_features_match, create_image, write_images
from tests.support.shards import start_forked_check
from tests.support.tars import write_shards
from tests.support.training import DropSevenths, make_trainer

SAMPLE_COUNT = 16


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


@pytest.fixture
def model():
    return CountingEncoder()


@pytest.fixture
def shards(tmp_path):
    return write_images(tmp_path / "images")


def create_datamodule(shards, *chain, **options):
    transforms = {f"t{index}": transform for index, transform in enumerate(chain)}
    defaults = {"batch_size": 4, "num_workers": 0, "train_transforms": transforms, "eval_transforms": transforms}
    return WebdatasetDataModule(shards, shards, **defaults | options)


def create_loader(shards, model, *steps, **options):
    return create_datamodule(shards, *steps, T.Normalize(), T.ModelFeatures(model), **options).train_dataloader()


def check_epochs(loader, model, epoch_count=1):
    """Check all features, and return the distinct images."""
    images = set()
    for _ in range(epoch_count):
        for batch in loader:
            assert_features_match(batch, model)
            images |= {image.numpy().tobytes() for image in batch["image"]}
    return images


@pytest.mark.parametrize("executor", ["inline", "threads", "processes"])
def test_each_flip_outcome_is_computed_once_over_epochs_and_runs(shards, model, executor):
    with closing(create_loader(shards, model, T.RandomHorizontalFlip(), executor=executor)) as loader:
        assert "cached by the weights, for both outcomes of t0" in str(loader.plan)
        images = check_epochs(loader, model, 3)
    assert len(images) == model.input_count > SAMPLE_COUNT
    assert model.batch_sizes[:4] == [4] * 4
    other = CountingEncoder()
    for p, options in (0, {}), (1, {}), (0.5, {"seed": 5, "train_subset": {"skip": 3}}):
        check_epochs(create_loader(shards, other, T.RandomHorizontalFlip(p), **options), other)
    assert model.input_count + other.input_count == 2 * SAMPLE_COUNT


@pytest.mark.parametrize("options", [{}, {"sampling": "balanced", "sampling_field": "label"}, {"sampling": "poisson"}])
def test_two_flips_leave_the_images_as_they_are_without_the_model(shards, model, options):
    chain = T.RandomVerticalFlip(0.3), T.RandomHorizontalFlip(0.6), T.Normalize()
    options = {"seed": 1, "batch_size": 1 if options.get("sampling") == "poisson" else 8} | options
    loader = create_datamodule(shards, *chain, T.ModelFeatures(model), **options).train_dataloader()
    reference, images = create_datamodule(shards, *chain, **options).train_dataloader(), set()
    for _ in range(3):
        for batch, expected in zip(loader, reference, strict=True):
            assert torch.equal(batch["image"], expected["image"])
            assert_features_match(batch, model)
            images |= {image.numpy().tobytes() for image in batch["image"]}
    assert 0 <= model.input_count - len(images) <= 2  # Two samples give an empty batch its shapes.


@pytest.mark.parametrize("flips_clips", [False, True])
@pytest.mark.parametrize("options", [{}, {"sampling": "balanced", "sampling_field": "label"}])
def test_frames_of_clips_are_cached(tmp_path, model, flips_clips, options):
    steps = [T.SampleSlices(3, "image"), T.RandomHorizontalFlip()][:: -1 if flips_clips else 1]
    loader = create_loader(write_images(tmp_path, [4], (5, 6, 8, 3)), model, *steps, **options)
    assert len(check_epochs(loader, model, 4)) == model.input_count > 12


def test_clips_run_whole_or_per_frame(tmp_path, model):
    clips = write_images(tmp_path, [4], (5, 6, 8, 3))
    check_epochs(create_loader(clips, model), model, 2)
    (batch,) = create_datamodule(clips, T.Normalize(), T.ModelFeatures(model, per_frame=True)).val_dataloader()
    assert model.batch_sizes == [4, 20]
    assert torch.equal(batch["features"][:, 2], model.compute_features(batch["image"][:, 2]).half())
    with pytest.raises(DataError, match="per_frame: true"):
        list(create_loader(clips, torch.nn.Conv2d(3, 1, 1)))


@pytest.mark.parametrize(
    ("steps", "options", "cause"),
    [
        ([T.RandomHorizontalFlip(), T.RandomCrop(5)], {}, "t1 before it cannot be cached, as it is random"),
        ([T.SimpleTransform({"image": np.flipud})], {}, "t0 before it cannot be cached, as is_deterministic=False"),
        ([], {"cache": "off"}, "cache=off"),
    ],
)
def test_plan_names_why_the_model_runs_every_time(shards, model, steps, options, cause):
    loader = create_loader(shards, model, *steps, **options)
    check_epochs(loader, model, 2)
    assert model.batch_sizes == [4] * 8
    assert "runs its model every time" in (reason := loader.plan.reasons[-1]) and cause in reason


EDITS = {
    "in place": lambda model: model.weight.detach().mul_(2),
    "through data": lambda model: model.weight.data.mul_(2),
    "buffer": lambda model: model.offset.add_(1),
    "reloaded": lambda model: model.load_state_dict({"weight": torch.ones(8)}, strict=False),
    "replaced": lambda model: model.load_state_dict({"weight": torch.ones(8)}, strict=False, assign=True),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("is_filled", [False, True])
def test_weights_edited_within_an_epoch_apply_at_once_and_leave_the_old_entry_intact(shards, model, edit, is_filled):
    with closing(create_loader(shards, model, executor="threads")) as loader:
        check_epochs(loader, model, is_filled)
        assert_features_match(next(iterator := iter(loader)), model)
        edit(model)
        check_epochs(iterator, model)
        check_epochs(loader, model)
        count = model.input_count
        check_epochs(loader, model)
    assert model.input_count == count
    check_epochs(create_loader(shards, original := CountingEncoder()), original)
    assert original.input_count == (0 if is_filled else 12)


def test_rewriting_equal_weights_keeps_the_cache(shards, model):
    for _ in range(2):
        for _ in create_loader(shards, model):
            model.offset.mul_(1)
            model.load_state_dict(model.state_dict())
            model.train(not model.training)
    assert model.input_count == SAMPLE_COUNT


def test_key_has_the_configuration_the_code_the_steps_and_the_data(shards, model, tmp_path):
    class Negated(CountingEncoder):
        def compute_features(self, images):
            return -super().compute_features(images)

    check_epochs(loader := create_loader(shards, model), model)
    model.scale = 3.0
    check_epochs(loader, model)
    check_epochs(create_loader(shards, model, T.CenterCrop(4)), model)
    check_epochs(create_loader(write_images(tmp_path / "images", shape=(5, 5, 3)), model), model)
    check_epochs(create_loader(shards, other := Negated()), other)
    assert (model.input_count, other.input_count) == (4 * SAMPLE_COUNT, SAMPLE_COUNT)


def test_parametrized_and_inference_modules_are_cached_and_unhashable_ones_are_not(shards):
    with torch.inference_mode():
        linear = torch.nn.Linear(8, 2)
    model = torch.nn.Sequential(linear, torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2)))
    loader = create_datamodule(shards, T.Normalize(), T.ModelFeatures(model)).val_dataloader()
    assert "cached by the weights" in str(loader.plan)
    assert torch.equal(next(iter(loader))["features"], next(iter(loader))["features"])
    model.lock = threading.Lock()
    assert next(iter(loader))["features"].shape == (4, 3, 6, 2)
    assert "every time, on cpu: the model holds a value that cannot be hashed" in str(loader.plan)


def test_edits_within_an_epoch_do_not_reach_the_old_entry(shards, model):
    normalize = T.Normalize()
    iterator = iter(create_datamodule(shards, normalize, T.ModelFeatures(model)).train_dataloader())
    next(iterator)
    normalize.mean[:] = 0
    next(iterator)
    model.scale = 2.0
    check_epochs(iterator, model)
    check_epochs(create_loader(shards, original := CountingEncoder()), original)
    assert original.input_count == 8


def test_changed_results_of_users_pure_code_are_recomputed(shards, model, monkeypatch):
    step = T.SimpleTransform({"image": lambda image: image // int(os.environ["DIVISOR"])}, pure=True)
    for divisor in "1", "1", "2":
        monkeypatch.setenv("DIVISOR", divisor)
        check_epochs(create_loader(shards, model, T.RandomHorizontalFlip(1), step), model)
    assert model.input_count == 2 * SAMPLE_COUNT


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_hits_and_misses_have_the_rounding_of_dtype(shards, model, dtype):
    chain = T.Normalize(), T.ModelFeatures(model, dtype=dtype)
    loader = create_datamodule(shards, *chain, dtypes={"features": "float64"}).train_dataloader()
    next(iter(loader))
    for batch in [*loader, *loader]:
        assert batch["features"].dtype == torch.float64
        assert torch.equal(batch["features"], model.compute_features(batch["image"]).to(getattr(torch, dtype)).double())
    assert model.input_count == SAMPLE_COUNT


def double_features(sample):
    sample["image"] *= 0
    return sample | {"doubled": 2 * sample["features"]}


@pytest.mark.parametrize(
    ("later", "field", "factor"),
    [
        ([T.RandomCrop(4), T.Normalize()], "features", 1),
        ([T.SimpleTransform({"image": lambda image: image.fill(0) or image}), T.Select("features")], "features", 1),
        ([T.Rename({"features": "tokens"})], "tokens", 1),
        ([T.Map(double_features)], "doubled", 2),
        ([T.SimpleTransform({"features": torch.neg}, batch_transform=True)], "features", -1),
        ([T.ModelFeatures(Function(torch.neg), "features", "negated")], "negated", -1),
        ([T.Filter(lambda features: features.sum() > 0, "features")], "features", 1),
    ],
)
def test_later_steps_follow_features_of_uint8_images(shards, model, later, field, factor):
    executor = "processes" if isinstance(later[-1], T.Select | T.Map) else "threads"
    with closing(create_datamodule(shards, T.ModelFeatures(model), *later, executor=executor)) as datamodule:
        loader = datamodule.train_dataloader()
        for batch in [*loader, *loader]:
            images = torch.tensor(np.array([create_image(int(key)) for key in batch["__key__"]]))
            assert torch.equal(batch[field], factor * model.compute_features(images).half())
    assert model.input_count == SAMPLE_COUNT


def test_dropped_features_are_not_computed(shards, model):
    datamodule = create_datamodule(shards, T.ModelFeatures(model), T.Select("label"))
    assert list(next(iter(datamodule.val_dataloader()))) == ["__key__", "label", "batch_size"]
    assert datamodule.get_sample("val", 2) == {"__key__": "2", "label": 2}
    assert model.input_count == 0


@pytest.mark.parametrize("collate", ["pad", Pad(lengths="features"), torch.utils.data.default_collate])
def test_collates_get_features_of_any_shapes(tmp_path, collate):
    heights = [3] * 4 if callable(collate) and not isinstance(collate, Pad) else [3, 5, 3, 4]
    shards = write_shards(tmp_path, [4], lambda number: {"image.npy": create_image(number, (heights[number], 2, 3))})
    loader = create_datamodule(shards, T.ModelFeatures(Function(torch.Tensor.float)), collate=collate).val_dataloader()
    for batch in [*loader, *loader]:
        assert batch["features"].dtype == torch.float16 and torch.equal(batch["features"], batch["image"].half())


@pytest.mark.parametrize("later", [None, T.SimpleTransform({"features": torch.clone})])
def test_mixture_with_skipped_samples(tmp_path, shards, model, later):
    def create_members(number):
        return {"image.npy": b"?" if number == 101 else create_image(number)}

    chain = T.RandomHorizontalFlip(), T.Normalize(), T.ModelFeatures(model)
    other = create_datamodule(
        write_shards(tmp_path / "other", [4], create_members, 100), *chain, later, on_error="skip"
    )
    with closing(MixedDataModule({"a": create_datamodule(shards, *chain), "b": other}, batch_size=5)) as mixture:
        loader = mixture.train_dataloader()
        assert len(check_epochs(loader, model, 3)) == model.input_count > 19
    assert loader.skipped == 3


def test_samples_share_the_cache_with_batches(shards, model):
    datamodule = create_datamodule(shards, T.Normalize(), T.ModelFeatures(model), num_workers=2)
    for sample in [*datamodule.val_data_iterator(), datamodule.get_sample("val", "3")]:
        assert torch.equal(sample["features"], model.compute_features(sample["image"][None])[0].half())
    check_epochs(datamodule.train_dataloader(), model)
    assert model.batch_sizes == [4] * 4


@pytest.mark.parametrize("is_cached", [False, True])
def test_streaming_transforms(shards, model, is_cached):
    chain = [T.ModelFeatures(model), DropSevenths()][:: 1 if is_cached else -1]
    rename = T.Rename({"label": "number"})
    loader = create_datamodule(shards, rename, T.Normalize(), *chain).val_dataloader()
    check_epochs(loader, model, 2)
    assert ("every time" in str(loader.plan)) != is_cached
    assert model.input_count == (SAMPLE_COUNT if is_cached else 26)


def test_module_and_generators_are_left_alone(shards):
    def draw_numbers(images):
        return torch.rand(len(images)) + random.random() + np.random.rand()

    model = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Dropout().eval(), Function(draw_numbers))
    states = pickle.dumps([random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()])
    batches = list(create_loader(shards, model))
    assert states == pickle.dumps([random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()])
    assert [module.training for module in model.modules()] == [True, True, False, True]
    assert model[0].weight.requires_grad and model[0].num_batches_tracked == 0
    assert not batches[0]["features"].requires_grad


def test_random_module_is_not_cached_and_draws_from_each_samples_seed(shards, caplog):
    def load_noise(**options):
        loader = create_loader(shards, Function(lambda images: torch.rand(len(images), 8)), **options)
        pairs = (zip(batch["__key__"], batch["features"].tolist(), strict=True) for batch in [*loader, *loader])
        return [(key, tuple(noise)) for one in pairs for key, noise in one]

    assert len({noise for _, noise in load_noise()}) == 2 * SAMPLE_COUNT
    assert load_noise() == load_noise(batch_size=8) == load_noise(cache="off", num_workers=2)
    assert "random in evaluation mode" in caplog.text


def test_module_that_ignores_its_draws_is_cached(shards, model):
    check_epochs(
        create_loader(shards, torch.nn.Sequential(Function(lambda x: x + 0 * torch.rand(())), model)), model, 2
    )
    assert model.batch_sizes == [4] * 5


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_lightning_precision(shards, precision):
    class Trainee(pl.LightningModule):
        def __init__(self, encoder):
            super().__init__()
            self.weight, self.encoder, self.batches = torch.nn.Parameter(torch.ones(())), encoder, []

        def training_step(self, batch):
            self.batches.append(batch)
            return (self.weight * batch["features"]).sum()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD([self.weight], 0)

    encoder = torch.nn.Conv2d(3, 2, 3)
    datamodule = create_datamodule(shards, T.Normalize(), T.ModelFeatures(encoder, dtype="float32"))
    make_trainer(precision=precision, max_epochs=1, num_sanity_val_steps=2).fit(trainee := Trainee(encoder), datamodule)
    for batch in trainee.batches:
        expected = encoder(batch["image"].to(encoder.weight.dtype)).float()
        torch.testing.assert_close(
            batch["features"].float(), expected, atol=0.02 * (precision == "bf16-true") + 1e-5, rtol=0
        )


def test_autocast_around_the_loader_has_no_effect(shards):
    encoder = torch.nn.Conv2d(3, 2, 3)
    with torch.autocast("cpu"):
        batch = next(
            iter(create_datamodule(shards, T.Normalize(), T.ModelFeatures(encoder, dtype="float32")).val_dataloader())
        )
    assert torch.equal(batch["features"], encoder(batch["image"]))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda images: OrderedDict(pooled=None, last_hidden_state=images[:, 0, 0] * 1.0), lambda x: x[:, 0, 0].half()),
        (lambda images: images.long().sum((1, 2, 3)), lambda x: x.long().sum((1, 2, 3))),
    ],
)
def test_hugging_face_and_integer_outputs(shards, function, expected):
    loader = create_datamodule(shards, T.ModelFeatures(Function(function))).val_dataloader()
    for batch in [*loader, *loader]:
        torch.testing.assert_close(batch["features"], expected(batch["image"]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda images: images * 1e6, "overflows float16.*dtype: bfloat16"),
        (lambda images: images.half() * 1e6, "computes in float16"),
        (lambda images: (images, images), "returned tuple; expected a tensor"),
        (lambda images: images.sum(), r"returned shape \[\]"),
        (lambda images: images @ torch.ones(5), r"failed on field 'image', torch.float32 \[4, 3, 6, 8\]"),
    ],
)
def test_bad_outputs_are_errors_even_if_samples_may_be_skipped(shards, function, message):
    with pytest.raises((ConfigError, DataError), match=message):
        list(create_loader(shards, Function(function), on_error="skip"))


def test_bad_arguments_and_orders(shards, model):
    with pytest.raises(ConfigError, match=r"needs a torch\.nn\.Module"):
        T.ModelFeatures(torch.neg)
    with pytest.raises(ConfigError, match="Did you mean 'float16'"):
        T.ModelFeatures(model, dtype="flaot16")
    with pytest.raises(ConfigError, match="after the MultiView"):
        T.MultiView({"view": {"transforms": {"a": T.ModelFeatures(model)}}})
    with pytest.raises(ConfigError, match=r"'t1' \(SampleSlices\).*must come before"):
        create_datamodule(shards, T.ModelFeatures(model), T.SampleSlices(1, "image")).val_dataloader()
    with pytest.raises(ConfigError, match="cannot take the result of the batch transform 't1'"):
        create_datamodule(shards, T.Normalize(), T.MixUp(), T.ModelFeatures(model)).val_dataloader()
    with pytest.raises(DataError, match="field 'video' is missing"):
        list(create_datamodule(shards, T.ModelFeatures(model, "video")).val_dataloader())


def test_past_the_disk_budget_features_are_computed(shards, model, monkeypatch, cache_dir):
    monkeypatch.setenv("OCLDATA_CACHE_LIMIT", "3000")
    check_epochs(create_loader(shards, model), model, 3)
    assert model.input_count > SAMPLE_COUNT
    assert sum(path.stat().st_size for path in cache_dir.glob("samples/*/data")) <= 3000


class HookedEncoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.outputs = torch.nn.Linear(3, 2), {}
        self.layer.register_forward_hook(lambda module, inputs, output: self.outputs.update(last=output))

    def forward(self, inputs):
        self.layer(inputs)
        return self.outputs["last"]


@pytest.mark.parametrize("has_graph", [False, True])
def test_copy_for_another_device_gives_the_output_of_a_hook(has_graph):
    with torch.set_grad_enabled(has_graph):
        (model := HookedEncoder())(torch.zeros(4, 3))
    inputs = torch.rand(4, 3)
    expected = inputs @ model.layer.weight.T + model.layer.bias
    torch.testing.assert_close(copy_to_device(model, torch.device("cpu"))(inputs), expected)
    assert copy_to_device(model, torch.device("meta"))(inputs.to("meta")).is_meta
    assert model.layer.weight.is_cpu
    assert type(copy_to_device(CountingEncoder(), torch.device("meta"))) is CountingEncoder


def test_spawned_workers_do_not_get_the_model(shards, model):
    model.scale = 123456.789
    plan = create_loader(shards, model).plan
    with is_starting_workers.set(True):
        assert b"batch_sizes" not in pickle.dumps(plan)
    assert pickle.loads(pickle.dumps(plan)).transforms[-1].transform.model.scale == model.scale


def test_lock_of_a_stalled_job_times_out(shards, model, monkeypatch):
    loader = create_loader(shards, model)
    next(iter(loader))
    monkeypatch.setattr(features, "_LOCK_TIMEOUT_SECONDS", 0.02)
    (extractor,) = FeatureResolver(loader.plan).extractors.values()
    with extractor.store.lock_slots(np.arange(SAMPLE_COUNT)):
        (job := start_forked_check(lambda: len(check_epochs(loader, model)) == SAMPLE_COUNT)).join()
    assert job.exitcode == 0


def test_concurrent_jobs_share_the_work_and_survive_a_kill_within_a_write(shards, tmp_path):
    log_path, context = tmp_path / "calls", multiprocessing.get_context("fork")
    barrier = context.Barrier(2)

    def write_and_die(descriptor, parts, start, size):
        os.pwritev(descriptor, parts[:2], start)
        os.kill(os.getpid(), signal.SIGKILL)

    def run_job(is_killed=False):
        torch.set_num_threads(1)
        model = CountingEncoder(str(log_path))
        loader = create_loader(shards, model, T.RandomHorizontalFlip())
        if is_killed:
            list(create_datamodule(shards, T.RandomHorizontalFlip()).val_dataloader())  # Fills the sample cache.
            next(iterator := iter(loader))
            store._write_parts = write_and_die
            next(iterator)
        barrier.wait(60)
        return len(check_epochs(loader, model, 12)) == 2 * SAMPLE_COUNT

    (killed := start_forked_check(lambda: run_job(is_killed=True))).join()
    assert (killed.exitcode, log_path.stat().st_size) == (-signal.SIGKILL, 8)
    for job in [start_forked_check(run_job) for _ in range(2)]:
        job.join()
        assert job.exitcode == 0
    assert log_path.stat().st_size == 2 * SAMPLE_COUNT + 4


def test_yaml_and_commands(shards, tmp_path, capsys, monkeypatch):
    (tmp_path / "conf" / "dataset").mkdir(parents=True)
    (tmp_path / "conf" / "dataset" / "encoded.yaml").write_text(
        f"""
        defaults: [base_webdataset]
        train_shards: {shards}
        batch_size: 4
        num_workers: 0
        train_transforms:
          t90_normalize: {{_target_: ocldata.transforms.Normalize}}
          t95_features:
            _target_: ocldata.transforms.ModelFeatures
            model: {{_target_: torch.nn.Conv2d, in_channels: 3, out_channels: 3, kernel_size: 3}}
        """
    )
    monkeypatch.chdir(tmp_path)
    for command, expected in {"inspect": "float16", "preview": "with image", "bench": "features took"}.items():
        cli.main([command, "--config-dir", "conf", "+dataset=encoded"])
        assert expected in capsys.readouterr().out
