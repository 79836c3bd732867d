"""The contract with the private names of Hydra and OmegaConf."""

import copy
import re
from pathlib import Path

from hydra.types import RunMode
from omegaconf import OmegaConf

import ocldata
from ocldata.config import hydra_adapter
from ocldata.config.search_path import create_search_path


def test_no_other_module_uses_private_names():
    private_name = re.compile(r"(hydra|omegaconf)[\w.]*\._(?!target_)|\._(value|set_value|get_node|dereference_node)\b")
    paths = Path(ocldata.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if private_name.search(path.read_text())] == ["hydra_adapter.py"]


def test_loader_calls_its_hooks_with_the_value_overrides():
    keys = []

    class Loader(hydra_adapter.ConfigLoader):
        def filter_defaults(self, defaults, load_default, overrides):
            return [default for default in defaults if "model" not in load_default(default)]

        def prepare_overrides(self, config, overrides):
            keys.extend(override.key_or_group for override in overrides)

    config = Loader(create_search_path(None)).load_configuration("config", ["dataset=dummy", "seed=1"], RunMode.RUN)
    assert keys == ["seed"] and "model" not in config and config.seed == 1
    for runtime in (config.hydra.runtime, copy.deepcopy(config).hydra.runtime):
        runtime.output_dir = "/a${b/\\${c}"
        assert runtime.output_dir == "/a${b/\\${c}"


def test_sweep_jobs_are_listed_in_the_order_of_the_basic_sweeper():
    loader = hydra_adapter.ConfigLoader(create_search_path(None))
    overrides = ["seed=range(2)"]
    config = loader.load_configuration("config", overrides, RunMode.MULTIRUN)
    config.hydra.sweeper.params = {"mode": "fit,test"}
    jobs = [(job.hydra.job.num, job.mode, job.seed) for job in hydra_adapter.iterate_sweep_jobs(loader, config)]
    assert jobs == [(0, "fit", 0), (1, "fit", 1), (2, "test", 0), (3, "test", 1)]


def test_override_values_round_trip():
    for text, value_count in [("'a,b'", 1), ("1,[x,null],{k:'v'}", 3)]:
        values = hydra_adapter.parse_override_values(f"key={text}")
        assert len(values) == value_count and hydra_adapter.format_override_values(values) == text


def test_strings_are_replaced_unresolved_and_resolved_in_their_parent():
    config = OmegaConf.create({"a": ["x", {"b": "${x}"}], "y": 1}, flags={"readonly": True})
    hydra_adapter.replace_strings(config, lambda text: text.replace("x", "y"))
    assert OmegaConf.to_container(config) == {"a": ["y", {"b": "${y}"}], "y": 1}
    assert hydra_adapter.resolve_string("${.b}/2", config.a[1]) == "1/2"
