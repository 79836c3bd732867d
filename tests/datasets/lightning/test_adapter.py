"""The contract with Lightning's private names: each adapter function against a real Trainer of each namespace."""

import ast
import importlib
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
import torchmetrics

from ocldata.datasets.lightning import adapter
from ocldata.datasets.lightning.adapter import ResumePoint
from ocldata.datasets.lightning.namespaces import NAMESPACES, Callback
from tests.support.training import make_trainer

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=NAMESPACES)
def namespace(request):
    return importlib.import_module(request.param)


class StatefulBatches:
    """Five batches. Calls `on_setup(trainer)` when a Trainer sets it up."""

    def __init__(self, on_setup=lambda trainer: None):
        self.on_setup = on_setup

    def __len__(self):
        return 5

    def __iter__(self):
        if trainer := adapter.find_calling_trainer():
            self.on_setup(trainer)
        return iter(torch.arange(5.0)[:, None])

    def state_dict(self):
        return {"saved": True}

    def load_state_dict(self, state):
        pass


def create_model(namespace, **hooks):
    class Model(namespace.LightningModule):
        def training_step(self, batch, index):
            self.steps.append((self.current_epoch, index))
            return self.weight.square()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model = type("Model", (Model,), hooks)()
    model.weight, model.steps = torch.nn.Parameter(torch.ones(())), []
    return model


def test_training_loaders_and_counters(namespace):
    points, callers = [], []

    def record_point(model, batch, index):
        assert adapter.find_calling_trainer() is None
        assert adapter.get_next_batch(trainer) == (model.current_epoch, index + 1)
        points.append(adapter.get_resume_point(trainer))

    loaders = [StatefulBatches(callers.append), StatefulBatches()]
    trainer = make_trainer(namespace, max_epochs=1, accumulate_grad_batches=2, limit_train_batches=4)
    trainer.fit(create_model(namespace, on_train_batch_start=record_point), loaders)
    assert set(callers) == {trainer}
    assert points == [(0, 0, 0, 1), (0, 0, 1, 2), (0, 2, 0, 1), (0, 2, 1, 2)]
    assert adapter.get_resume_point(trainer) == ResumePoint(1)
    assert adapter.get_train_loaders(trainer) == loaders and adapter.get_batch_limits(trainer) == [4, 4]
    assert adapter.get_combination_mode(trainer) == "max_size_cycle"
    adapter.reset_train_dataloader(trainer)
    assert trainer.train_dataloader is None


@pytest.mark.parametrize("sets_up_early", [False, True])
def test_restored_counters_choose_the_first_batch(namespace, tmp_path, sets_up_early):
    trainer, observed = make_trainer(namespace, max_epochs=1), []
    trainer.fit(create_model(namespace), StatefulBatches())
    trainer.save_checkpoint(path := tmp_path / "saved.ckpt")

    def restore_counters(trainer):
        if adapter.get_train_loaders(trainer):
            observed.append((bool(adapter.get_pending_loop_state(trainer)), adapter.get_pending_loader_states(trainer)))
            adapter.restore_counters(trainer, ResumePoint(2, 3))

    def set_up_loaders(model):
        assert not sets_up_early or model.trainer.estimated_stepping_batches

    model = create_model(namespace, on_fit_start=set_up_loaders)
    make_trainer(namespace, max_epochs=4).fit(model, StatefulBatches(restore_counters), ckpt_path=path)
    assert observed == [(sets_up_early, [{"saved": True}])]
    assert model.steps == [(2, 3), (2, 4), *((3, index) for index in range(5))]


def test_an_error_during_setup_is_the_only_error(namespace):
    def raise_error(trainer):
        if adapter.get_train_loaders(trainer):
            assert trainer.fit_loop._data_fetcher is not None
            adapter.discard_data_fetcher(trainer)
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        make_trainer(namespace, max_epochs=1).fit(create_model(namespace), StatefulBatches(raise_error))


def test_added_callback_is_unique_and_follows_the_learning_rate_finder(namespace):
    finder_callback = importlib.import_module(f"{namespace.__name__}.tuner.lr_finder")._LRCallback(1)
    trainer = make_trainer(namespace, callbacks=[finder_callback, user_callback := namespace.Callback(), Callback()])
    adapter.add_callback(trainer, added := Callback())
    assert trainer.callbacks == [finder_callback, added, user_callback]


def test_logged_values_can_be_read_and_replaced(namespace):
    trainer, loader, logged = make_trainer(namespace), StatefulBatches(), {}
    trainer.strategy.reduce = reduce = mock.Mock(wraps=trainer.strategy.reduce)

    def replace_values():
        logged.update(adapter.get_logged_values(trainer))
        for name in ("mean", "never logged"):
            adapter.set_epoch_value(trainer, name, logged["mean"].options, torch.tensor(7.0))
        adapter.set_epoch_value(trainer, "metric", logged["metric"].options, model.metric)

    def log_values(model, batch, index):
        assert adapter.get_evaluation_loader(trainer, 0) is loader
        adapter.set_logged_batch_size(trainer, 3)
        reduce.reset_mock()
        with adapter.disable_step_sync(trainer):
            model.log("step", 1.0, on_step=True, on_epoch=False, sync_dist=True)
        reduce.assert_not_called()
        model.metric.update(batch)
        model.log_dict({"mean": batch.mean(), "metric": model.metric})

    with ExitStack() as stack:
        model = create_model(
            namespace,
            test_step=log_values,
            on_test_start=lambda _: stack.enter_context(adapter.call_after_each_loader(trainer, replace_values)),
        )
        model.metric = torchmetrics.SumMetric()
        scores = trainer.test(model, loader, verbose=False)
    assert scores == [{"mean": 7, "never logged": 7, "metric": 10}]
    assert {name: value[1:] for name, value in logged.items()} == {"mean": (30, 15), "metric": (None, 0)}


def test_concatenated_states_exclude_other_reductions():
    assert adapter.get_concatenated_states(torchmetrics.CatMetric()) == {"value": []}
    assert adapter.get_concatenated_states(torchmetrics.SumMetric()) == {}


def test_other_modules_use_no_private_attribute_of_the_trainer():
    for path in set(Path(adapter.__file__).parent.glob("*.py")) - {Path(adapter.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node).startswith(("trainer.", "module.", "metric.")):
                assert not node.attr.startswith("_") and not node.attr.endswith("_loop"), f"{path}:{node.lineno}"


def test_spawning_launcher_is_detected_and_can_be_disabled(namespace):
    options = {"accelerator": "cpu", "devices": 2, "logger": False}
    assert not adapter.has_spawning_launcher(namespace.Trainer(strategy="ddp", **options))
    trainer = namespace.Trainer(strategy="ddp_spawn", **options)
    assert adapter.has_spawning_launcher(trainer) and not adapter.signal_spawned_ranks(trainer, 0)
    adapter.disable_launcher(trainer)
    assert trainer.strategy.launcher.launch(int, "11", base=2, trainer=trainer) == 3


def test_restore_phase_follows_the_traceback(namespace, tmp_path):
    (tmp_path / "read").write_bytes(b"corrupt")
    torch.save({"state_dict": {}, "pytorch-lightning_version": namespace.__version__}, tmp_path / "apply")
    for phase, error_type in (("read", Exception), ("apply", RuntimeError), (None, ZeroDivisionError)):
        trainer = namespace.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, max_steps=1)
        model = create_model(namespace, on_fit_start=lambda self: 1 / 0)
        with pytest.raises(error_type) as error:
            trainer.fit(model, StatefulBatches(), ckpt_path=phase and tmp_path / phase)
        assert adapter.find_restore_phase(error.value) == phase
