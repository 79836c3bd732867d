import numpy as np
import pytest
from PIL import Image

from ocldata.drawing import create_palette, get_label_colors
from tests.support.commands import create_step_config, run_command, write_config, write_mixture
from tests.support.tars import write_shards

SIDE, MARGIN, GAP = 128, 4, 2
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
NOISE = np.random.default_rng(0).integers(40, 200, (SIDE, SIDE, 3), np.uint8)


@pytest.fixture
def preview(tmp_path, capsys):
    def run_preview(sample, transforms=None, *arguments, **keys):
        shards = write_shards(tmp_path / "shards", [1], lambda _: sample)
        config = write_config(tmp_path, train_shards=shards, train_transforms=transforms or {}, **keys)
        output = run_command(capsys, "preview", *config, "--output", tmp_path / "new/sheet.png", *arguments)
        return np.asarray(Image.open(tmp_path / "new/sheet.png")), output

    return run_preview


def get_tile(sheet, row=0, column=0):
    return sheet[MARGIN + row * (SIDE + GAP) :, MARGIN + column * (SIDE + GAP) :][:SIDE, :SIDE]


def create_rectangle_mask(height=SIDE, width=SIDE):
    ids = np.zeros((height, width, 1), np.uint8)
    ids[50:90, 40:70] = 1
    return ids


@pytest.mark.parametrize("chain", ["none", "built_in", "renamed", "torchvision"])
def test_normalization_is_inverted_exactly(preview, chain):
    if chain == "torchvision":
        pytest.importorskip("torchvision")
    vision = [
        create_step_config("torchvision.transforms.ToTensor"),
        create_step_config("torchvision.transforms.Normalize", **IMAGENET),
    ]
    compose = create_step_config("torchvision.transforms.Compose", transforms=vision)
    transforms = {
        "none": {},
        "built_in": {"a": create_step_config("Normalize", **IMAGENET)},
        "renamed": {
            "a": create_step_config("Normalize", **IMAGENET),
            "b": create_step_config("Rename", mapping={"image": "pixels"}),
        },
        "torchvision": {"a": create_step_config("SimpleTransform", transforms={"image": compose})},
    }[chain]
    sheet, _ = preview({"image.npy": NOISE}, transforms)
    assert np.array_equal(get_tile(sheet), NOISE)


@pytest.mark.parametrize("seed", [0, 1])
def test_masks_and_boxes_align_with_the_image_after_random_crop_and_flip(preview, seed):
    ids = create_rectangle_mask(150, 160)
    sample = {
        "image.npy": np.repeat(ids * 200, 3, -1),
        "thing.npy": ids[None],
        "where.npy": np.array([[40, 50, 70, 90]]),
    }
    fields = {"masks": ["thing"], "boxes": ["where"]}
    transforms = {
        "a": create_step_config("RandomCrop", size=SIDE, **fields),
        "b": create_step_config("RandomHorizontalFlip", p=1, **fields),
        "c": create_step_config("Normalize"),
    }
    sheet, output = preview(sample, transforms, f"seed={seed}")
    assert "1 train sample, with image, thing, where." in output
    original, overlaid = get_tile(sheet), get_tile(sheet, 1)
    assert original.any(-1).sum() == 40 * 30
    assert np.array_equal((original != overlaid).any(-1), original.any(-1))


def test_boxes_are_scaled_with_an_upsampled_image(preview):
    boxes = np.array([[-1, -1, -1, -1], [4, 8, 20, 16], [0, 0, 0, 0]], np.float32)
    sheet, _ = preview({"image.npy": np.zeros((32, 32, 3), np.uint8), "boxes.npy": boxes})
    expected = np.zeros((SIDE, SIDE, 3), np.uint8)
    expected[32:64, 16:80] = create_palette(2)[1]
    expected[33:63, 17:79] = 0
    assert np.array_equal(get_tile(sheet, 1), expected)


@pytest.mark.parametrize("transforms", [{}, {"a": create_step_config("OneHotMasks", classes=2)}])
def test_clip_is_rendered_as_a_row_without_tinting_the_background(preview, transforms):
    video = np.stack([NOISE + frame for frame in range(3)])
    masks = np.stack([np.roll(create_rectangle_mask(), 10 * frame, 1) for frame in range(3)])
    sheet, _ = preview({"video.npy": video, "mask.npy": masks}, transforms, fields=["video", "mask"])
    for frame in range(3):
        assert np.array_equal(get_tile(sheet, 0, frame), video[frame])
        assert np.array_equal((get_tile(sheet, 1, frame) != video[frame]).any(-1), masks[frame, ..., 0])


def test_each_dataset_of_a_mixture_is_denormalized_with_its_own_statistics(tmp_path, capsys):
    shards = write_shards(tmp_path / "shards", [1], lambda _: {"image.npy": NOISE})
    write_config(tmp_path, "a", val_shards=shards, eval_transforms={"a": create_step_config("Normalize")})
    write_config(tmp_path, "b", val_shards=shards, eval_transforms={"a": create_step_config("Normalize", **IMAGENET)})
    run_command(capsys, "preview", *write_mixture(tmp_path, "ab"), "--output", tmp_path / "sheet.png")
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    assert np.array_equal(get_tile(sheet), NOISE)
    assert np.array_equal(get_tile(sheet[:, SIDE + 3 * GAP :]), NOISE)


def test_each_view_is_a_row_denormalized_with_its_own_statistics(preview):
    flipped = {"a": create_step_config("RandomHorizontalFlip", p=1), "b": create_step_config("Normalize")}
    views = {
        "first": {"count": 2, "transforms": {"a": create_step_config("Normalize", **IMAGENET)}},
        "second": {"count": 9, "transforms": flipped},
    }
    sample = {"image.npy": NOISE, "mask.npy": np.stack([create_rectangle_mask()] * 2)}
    sheet, output = preview(sample, {"a": create_step_config("MultiView", views=views)}, fields=["mask"])
    assert "with first, second.\nNot drawn: mask." in output
    assert all(np.array_equal(get_tile(sheet, 0, column), NOISE) for column in range(2))
    assert all(np.array_equal(get_tile(sheet, 1, column), NOISE[:, ::-1]) for column in range(9))


def test_erased_and_mixed_batch_is_drawn(preview):
    transforms = {
        "a": create_step_config("Normalize"),
        "b": create_step_config("RandomErasing", p=1),
        "c": create_step_config("MixUp", num_classes=3),
    }
    sheet, output = preview({"image.npy": NOISE, "label.cls": 1}, transforms)
    assert "with image.\nNot drawn: label." in output
    assert 0.6 < (get_tile(sheet) == NOISE).all(-1).mean() < 0.99


def test_clouds_are_colored_by_label(preview):
    points = np.array([[0, 0, 0], [0, 0, 5], [9, 0, 0], [9, 9, 0]], np.float32)
    sample = {"points.npy": points, "labels.npy": np.array([1, 2, 3, -1])}
    sheet, output = preview(
        sample, {"a": create_step_config("Voxelize", voxel_size=1, labels=["labels"])}, collate="sparse"
    )
    assert "with input, labels." in output
    is_visible = [(sheet[:388] == color).all(-1).any() for color in get_label_colors(sample["labels.npy"])]
    assert is_visible == [False, True, True, True]


def test_user_errors_exit_with_their_cause(preview, tmp_path):
    with pytest.raises(SystemExit, match=r"no image, clip or sparse point cloud among the fields label"):
        preview({"label.cls": 1})
    with pytest.raises(SystemExit, match="no val split"):
        preview({"image.npy": NOISE}, {}, "--split", "val")
    with pytest.raises(SystemExit, match="Cannot write"):
        preview({"image.npy": NOISE}, {}, "--output", tmp_path / "conf/dataset/mine.yaml/sheet.png")
