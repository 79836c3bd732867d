"""The schemas match their datamodules."""

import dataclasses
import inspect

import hydra
import pytest

from ocldata import config
from ocldata.config.signatures import get_parameters


@pytest.mark.parametrize(
    "schema", [config.WebdatasetConfig, config.DummyConfig, config.ArrowConfig, config.MixedConfig]
)
def test_schemas_have_the_arguments_and_defaults_of_their_datamodules(schema):
    datamodule = hydra.utils.get_class(schema._target_)
    fields = {field.name: field.default for field in dataclasses.fields(schema) if field.name != "_target_"}
    assert set(fields) <= set(get_parameters(datamodule)[0])
    for name, parameter in inspect.signature(datamodule).parameters.items():
        if fields.get(name) not in (None, dataclasses.MISSING, "???") and parameter.default is not None:
            assert fields[name] == parameter.default, name
