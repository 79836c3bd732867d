from pathlib import Path

from ocldata.prepare.catalog import get_recipe


def test_each_shipped_config_has_a_recipe():
    for config in (Path(__file__).parents[2] / "conf/dataset").glob("*.yaml"):
        # VideoSAUR's shards are written by its own scripts.
        if "DATASET_PREFIX}/" in (text := config.read_text()) and not config.stem.startswith("videosaur"):
            assert f"DATASET_PREFIX}}/{get_recipe(config.stem).directory}/" in text
