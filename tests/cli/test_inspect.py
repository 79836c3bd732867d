import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from ocldata.cli.text import format_byte_size
from ocldata.config import compose_datamodule
from tests.support.clips import create_clip_members
from tests.support.commands import create_step_config, run_command, split_rows, write_config, write_mixture
from tests.support.prepared import encode_image, write_files
from tests.support.tars import write_shards, write_tar


def create_members(number):
    sample = {"image.npy": np.full((20 + number, 30, 3), number, np.uint8), "label.cls": number}
    return sample | ({"extra.json": {"a": 1}} if number < 3 else {})


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", [4, 6], create_members)


def test_shards(shards, capsys):
    output = run_command(capsys, "inspect", shards)
    assert output.startswith("10 samples in 2 shards, 23 kB")
    assert ["image", "uint8", "[20..29, 30, 3]", "2.2 kB", "2.3 kB", "all", "image.npy"] in split_rows(output)
    assert ["extra", "dict", "{a}", "8 B", "3", "extra.json"] in split_rows(output)


def test_a_table_beside_shards_does_not_hide_them(shards, tmp_path, capsys):
    (tmp_path / "shards/labels.csv").write_text("__key__,label\n0,1\n")
    assert run_command(capsys, "inspect", tmp_path / "shards").startswith("10 samples in 2 shards")


def test_numbered_frames_share_one_row(tmp_path, capsys):
    shards = write_shards(tmp_path / "clips", [2], lambda clip: create_clip_members(clip, range(3 + 40 * clip)))
    rows = {row[0]: row[1:] for row in split_rows(run_command(capsys, "inspect", shards))[2:]}
    assert rows.keys() == {"boxes", "instance_mask.N", "mask.N", "video.N"}
    assert rows["video.N"][:2] + rows["video.N"][-2:] == ["uint8", "[3..43, 12, 16, 3]", "46 frames", "video.N.png"]
    (tmp_path / "labels.csv").write_text("__key__,label\n0,5\n1,6\n")
    config = write_config(tmp_path, val_shards=shards, joins=[{"path": f"{tmp_path}/labels.csv"}], fields=["label"])
    joined_rows = {row[0]: row[1:] for row in split_rows(run_command(capsys, "inspect", *config)) if row}
    assert joined_rows["video.N"] == rows["video.N"]


def test_a_field_that_cannot_be_decoded_hides_no_other(tmp_path, capsys):
    shards = write_shards(tmp_path, [2], lambda number: {"thing.pkl": pickle.dumps(1.5), "label.cls": number})
    output = run_command(capsys, "inspect", shards)
    assert [row[:2] for row in split_rows(output)[2:4]] == [["label", "int"], ["thing", "unreadable"]]
    assert "allow_pickle" in output
    assert split_rows(run_command(capsys, "inspect", "--allow-pickle", shards))[3][:2] == ["thing", "float"]


@pytest.mark.parametrize("location", ["", "part.parquet", "*.parquet"])
def test_tables(tmp_path, capsys, location):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pa.table({"ids": pa.array([[1], [1, 2, 3]], pa.list_(pa.int32()))}), tmp_path / "part.parquet")
    output = split_rows(run_command(capsys, "inspect", tmp_path / location))
    assert output == [["2 samples"], ["field", "dtype", "shape", "decoded"], ["ids", "int32", "[1..3]", "8 B"]]


def test_config_shows_steps_in_running_order_and_a_batch(tmp_path, shards, capsys):
    transforms = {
        "t00_late": create_step_config("DuplicateFields", mapping={"image": "copy"}, batch_transform=True),
        "t40_normalize": create_step_config("Normalize"),
        "t30_crop": create_step_config("RandomCrop", size=8),
        "t20_resize": create_step_config("Resize", size=16),
        "t10_odd": create_step_config("Filter", fields=["label"], predicate="${lambda_fn:'lambda n: n % 2'}"),
    }
    config = write_config(tmp_path, train_shards=shards, test_shards=f"{tmp_path}/no", train_transforms=transforms)
    output = run_command(capsys, "inspect", *config, "dataset.batch_size=2")
    assert output.startswith("train: 5 samples, 2 steps with batches of 2")
    assert [row for row in split_rows(output) if row[0][:2] in ("t0", "t1", "t2", "t3", "t4")] == [
        ["t10_odd", "Filter(predicate=lambda n: n % 2, fields=[label])"],
        ["t20_resize", "Resize(size=16)"],
        ["t30_crop", "RandomCrop(size=[8, 8])"],
        ["t40_normalize", "Normalize()"],
        ["t00_late", "DuplicateFields(mapping={image: copy})"],
    ]
    plan = compose_datamodule([config[2], "dataset.batch_size=2"], str(config[1])).train_dataloader().plan
    assert textwrap.indent(str(plan), "    ") in output
    assert "Read: image, label\n" in output
    assert "The cache ends before t30_crop: it is random." in output
    assert ["copy", "float32", "[2, 3, 8, 8]", "1.5 kB"] in [row[:4] for row in split_rows(output)]
    assert "test: missing." in output


def test_a_random_torchvision_chain_is_not_advised_to_be_pure(tmp_path, shards, capsys):
    v2 = "torchvision.transforms.v2"
    chain = create_step_config(
        f"{v2}.Compose",
        transforms=[create_step_config(f"{v2}.ToImage"), create_step_config(f"{v2}.RandomResizedCrop", size=8)],
    )
    transforms = {"a": create_step_config("SimpleTransform", transforms={"image": chain})}
    config = write_config(tmp_path, train_shards=shards, train_transforms=transforms, batch_size=2)
    output = run_command(capsys, "inspect", *config)
    assert "pure" not in output and "it is random" in output
    assert "ocldata.transforms has a faster equivalent of torchvision's RandomResizedCrop." in output


def test_views_show_their_chains_and_builtin_equivalents(tmp_path, shards, capsys):
    crop = create_step_config(
        "TorchvisionTransform", transform=create_step_config("torchvision.transforms.v2.CenterCrop", size=8)
    )
    views = {"small": {"count": 2, "transforms": {"a": crop, "b": create_step_config("Normalize")}}}
    config = write_config(
        tmp_path, train_shards=shards, train_transforms={"a": create_step_config("MultiView", views=views)}
    )
    output = run_command(capsys, "inspect", *config)
    assert "MultiView(views={small: TorchvisionTransform > Normalize})" in output
    assert "faster equivalent of torchvision's CenterCrop." in output


def test_directory_dataset_works_in_every_command(tmp_path, capsys):
    for split, size in (("train", 9), ("val", 7)):
        write_files(
            tmp_path / "images" / split, {f"{n}/0.png": encode_image(np.zeros((size, 8, 3), np.uint8)) for n in "ab"}
        )
    locations = {f"{split}_directory": str(tmp_path / "images" / split) for split in ("train", "val")}
    config = write_config(tmp_path, defaults=["base_directory"], batch_size=2, **locations)
    assert "val: 2 samples, 1 step" in run_command(capsys, "inspect", *config)
    assert "later epochs" in run_command(capsys, "bench", *config)
    assert "Checked 4 samples. Bad samples: 0." in run_command(capsys, "verify", *config)
    assert "2 train samples, with image." in run_command(capsys, "preview", *config, "--output", tmp_path / "sheet.png")


def test_mixture(tmp_path, shards, capsys):
    write_config(tmp_path, "a", train_shards=shards, fields=["label"])
    write_config(tmp_path, "b", train_shards=shards, fields=["label"], train_subset={"first": 2})
    output = run_command(capsys, "inspect", *write_mixture(tmp_path, "ab", weights={"a": 1, "b": 3}))
    assert "train: 12 samples, too few to train with batches of 32" in output
    assert "a: 10 samples, 25% of an epoch" in output
    assert "b: 2 samples, 75% of an epoch" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.tar"], "absent.tar does not exist"),
        (["+dataset=clevr"], "ocldata prepare clevr"),
        (["+dataset=dummy", "+dataset.batch_sise=8"], "batch_size"),
    ],
)
def test_user_errors_exit_with_their_cause(capsys, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run_command(capsys, "inspect", *arguments)


def test_byte_sizes_are_rounded_to_a_unit():
    assert list(map(format_byte_size, (0, 999, 1000, 9_960, 999_600))) == ["0 B", "999 B", "1.0 kB", "10 kB", "1.0 MB"]


def test_help_and_cache_import_nothing_heavy():
    script = """
import contextlib, sys
from ocldata.cli import main
for command in ("inspect", "preview", "bench", "cache"):
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
main(["cache"])
print({"torch", "numba"} & set(sys.modules))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.endswith("holds nothing.\nset()\n")


def test_a_command_that_imports_torch_ends_quietly():
    script = "from ocldata.cli import main; main(['inspect', '+dataset=dummy'])"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "image" in result.stdout and not result.stderr


def test_dots_in_names_make_many_fields_of_which_few_are_shown(tmp_path, capsys):
    shard = write_tar(tmp_path / "a.tar", [(f"photo{number}.rf.{number}.cls", b"1") for number in range(300)])
    output = run_command(capsys, "inspect", shard)
    assert "Not shown: 200 more fields. A key ends at the first dot" in output and len(output.splitlines()) < 110


def test_joined_fields_are_listed_with_the_stored_ones(tmp_path, shards, capsys):
    side = write_shards(tmp_path / "side", [10], lambda number: {"score.cls": number})
    config = write_config(tmp_path, train_shards=shards, joins=[{"path": side}], fields=["label", "score"])
    output = run_command(capsys, "inspect", *config)
    assert "10 samples in 2 shards" in output
    assert {"label": "label.cls", "score": "int"}.items() <= {
        row[0]: row[-1] for row in reversed(split_rows(output))
    }.items()


def test_packed_sequences_show_the_stored_samples(tmp_path, capsys):
    shards = write_shards(tmp_path / "shards", [10], lambda number: {"input_ids.npy": np.arange(number + 1)})
    transforms = {"pack": create_step_config("PackSequences", length=16, fields=["input_ids"])}
    config = write_config(tmp_path, train_shards=shards, train_transforms=transforms, batch_size=1)
    assert "Stored: 10 samples in 1 shard" in run_command(capsys, "inspect", *config)
