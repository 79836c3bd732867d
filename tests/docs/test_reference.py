"""The manual's links resolve, and its reference matches the public interface."""

import ast
import dataclasses
import inspect
import re

import pytest

import ocldata
from ocldata import cli, config, metrics, models, preprocessing, sparse, transforms
from ocldata.prepare.catalog import RECIPES
from tests.support.manual import PAGES, ROOT, read_page, read_prose

PUBLIC_MODULES = (ocldata, transforms, preprocessing, metrics, models, sparse)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def find_missing_names(names, *pages):
    text = "\n".join(map(read_page, pages))
    return sorted(name for name in names if not re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text))


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_and_anchors_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


def test_readme_links_every_page():
    assert find_missing_names(PAGES[1:], "README.md") == []


def test_pages_named_in_source_files_exist():
    files = [
        path
        for name in ("ocldata", "conf", "examples")
        for path in (ROOT / name).rglob("*")
        if path.suffix in (".py", ".yaml")
    ]
    named = {page for path in files for page in re.findall(r"docs/[\w/-]+\.md", path.read_text(encoding="utf-8"))}
    assert named <= set(PAGES)


@pytest.mark.parametrize("module", PUBLIC_MODULES, ids=lambda module: module.__name__)
def test_manual_names_every_export(module):
    assert find_missing_names(module.__all__, *PAGES) == []


def test_reference_names_every_option():
    schemas = [value for name in config.__all__ if dataclasses.is_dataclass(value := getattr(config, name))]
    options = {f"`{field.name}`" for schema in schemas for field in dataclasses.fields(schema)} - {"`_target_`"}
    assert find_missing_names(options, "docs/reference/datamodules.md") == []


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_reference_names_every_command_and_flag(command):
    flags = re.findall(r'add_argument\(\s*"(--[\w-]+)', read_page(f"ocldata/cli/{command}.py"))
    section = read_page("docs/reference/commands.md").partition(f"\n## {command}\n")[2].partition("\n## ")[0]
    assert [name for name in (f"ocldata {command}", *flags) if name not in section] == []


def test_reference_names_every_environment_variable():
    names = {name for path in ROOT.glob("ocldata/**/*.py") for name in re.findall(r"OCLDATA_[A-Z_]+", read_page(path))}
    internal_names = {"OCLDATA_HIDDEN"}
    assert find_missing_names(names - internal_names, "docs/reference/configuration.md") == []


def test_reference_names_every_shipped_config():
    datasets = {path.stem for path in ROOT.glob("conf/dataset/[!_]*.yaml")} | {recipe.name for recipe in RECIPES}
    movi_variants = {name for name in datasets if name.startswith("movi_")}  # The page gives them as a pattern.
    assert find_missing_names(datasets - movi_variants, "docs/reference/datasets.md") == []
    experiments = [f"{path.parent.name}/{path.stem}" for path in ROOT.glob("conf/experiment/*/[!_]*.yaml")]
    model_names = [path.stem for path in ROOT.glob("conf/model/*.yaml")]
    assert find_missing_names([*experiments, *model_names], "docs/reference/models.md") == []


def test_documented_signatures_have_real_arguments_and_defaults():
    exports = {name: getattr(module, name) for module in PUBLIC_MODULES for name in module.__all__}
    calls = [
        call for page in PAGES for call in re.findall(r"`(\w+)\(([^`]*)\)`", read_prose(page)) if call[0] in exports
    ]
    assert len(calls) > 50
    for name, arguments in calls:
        parameters = inspect.signature(exports[name]).parameters
        for argument, default in re.findall(r"(\w+)(?:=(\[.*?\]|\(.*?\)|[^,]+))?", arguments):
            assert argument in parameters, f"{name} has no argument '{argument}'"
            if default:
                documented, expected = ast.literal_eval(default), parameters[argument].default
                is_sequence = isinstance(documented, list)  # YAML's notation, with rounded values.
                assert documented == (pytest.approx(expected, 1e-3) if is_sequence else expected), (name, argument)
