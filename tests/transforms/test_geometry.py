import pickle
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from scipy.stats import ks_2samp
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from ocldata.errors import ConfigError, SampleError
from ocldata.transforms.flow import DequantizeFlow
from ocldata.transforms.geometry import CenterCrop, RandomCrop, RandomHorizontalFlip, RandomResizedCrop, Resize

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FIELDS = {"images": ["image", "video"], "masks": ["stack", "ids"], "boxes": "boxes", "flows": "flow"}
SEEDS = np.random.default_rng(0).integers(0, 2**64, 2000, np.uint64)
sides = st.integers(2, 60)
sizes = st.tuples(sides, sides)
seeds = st.integers(0, 2**64 - 1)


def create_scene(height=30, width=40):
    rng = np.random.default_rng([height, width])
    corners = np.sort(rng.random((5, 2, 2)), axis=1) * [width, height]
    sample = {
        "image": rng.integers(0, 256, (height, width, 3), np.uint8),
        "video": rng.integers(0, 256, (2, height, width, 3), np.uint8),
        "stack": rng.integers(0, 256, (2, 3, height, width, 1), np.uint8),
        "ids": rng.integers(0, 1000, (height, width), np.int32),
        "boxes": corners.reshape(5, 4).astype(np.float32),
        "flow": rng.normal(size=(height, width, 2)).astype(np.float32),
    }
    for array in sample.values():
        array.flags.writeable = False
    return sample


def draw_window(step, size, seed):
    return tuple(step.compute_plans(np.array([size]), np.array([seed], np.uint64))[0, :4].tolist())


def apply_step(step, sample, seed=0):
    return step.apply(dict(sample), seed)


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for field in expected:
        np.testing.assert_array_equal(actual[field], expected[field], strict=True, err_msg=field)


def assert_like_torchvision(result, sample, on_images, on_masks=None, stretch=(1, 1)):
    def transform_field(field, transform):
        array = sample[field] if field != "ids" else sample[field][..., None]
        pixels = transform(torch.tensor(array).movedim(-1, -3)).movedim(-3, -1).numpy()
        return pixels if field != "ids" else pixels[..., 0]

    for field in FIELDS["images"]:
        expected = transform_field(field, on_images)
        assert (result[field].shape, result[field].dtype) == (expected.shape, np.uint8)
        assert np.abs(result[field].astype(int) - expected).max() <= 1
    for field in FIELDS["masks"]:
        np.testing.assert_array_equal(result[field], transform_field(field, on_masks or on_images), strict=True)
    np.testing.assert_allclose(result["flow"], transform_field("flow", on_masks or on_images) * stretch, rtol=1e-6)
    image_size = sample["image"].shape[:2]
    boxes = tv_tensors.BoundingBoxes(
        sample["boxes"].copy(), format="XYXY", canvas_size=image_size, clamping_mode="hard"
    )
    np.testing.assert_allclose(result["boxes"], on_images(boxes).numpy(), atol=1e-4)


@given(sizes, sizes)
def test_center_crop_also_of_smaller_images(image_size, size):
    def crop(value):
        if not isinstance(value, tv_tensors.BoundingBoxes):
            return v2.functional.center_crop(value, size)
        # With odd padding torchvision moves boxes one pixel off its own image, so see where the pixels went.
        positions = v2.functional.center_crop(torch.tensor(np.indices(image_size) + 1), size)
        first = positions[0].nonzero()[0]
        return v2.functional.crop(value, *(positions[:, *first] - 1 - first).tolist(), *size)

    sample = create_scene(*image_size)
    assert_like_torchvision(apply_step(CenterCrop(size, **FIELDS), sample), sample, crop)


@given(sizes, sizes | sides, st.sampled_from([InterpolationMode.BILINEAR, InterpolationMode.BICUBIC]), st.booleans())
def test_resize(image_size, size, mode, limited):
    sample, max_size = create_scene(*image_size), size + 30 if limited and isinstance(size, int) else None
    result = apply_step(Resize(size, mode, max_size, **FIELDS), sample)
    on_masks = v2.Resize(size, InterpolationMode.NEAREST_EXACT, max_size)
    stretch = np.divide(result["ids"].shape, image_size)
    assert_like_torchvision(result, sample, v2.Resize(size, mode, max_size), on_masks, stretch)


@given(sizes, sizes, seeds)
def test_random_resized_crop(image_size, size, seed):
    sample, step = create_scene(*image_size), RandomResizedCrop(size, **FIELDS)
    window = draw_window(step, image_size, seed)

    def crop(mode):
        return lambda value: v2.functional.resized_crop(value, *window, list(size), mode)

    on_images, on_masks = crop(InterpolationMode.BILINEAR), crop(InterpolationMode.NEAREST_EXACT)
    assert min(window) >= 0 and (np.add(window[:2], window[2:]) <= image_size).all()
    assert_like_torchvision(apply_step(step, sample, seed), sample, on_images, on_masks, np.divide(size, window[2:]))


@pytest.mark.parametrize("image_size", [(480, 640), (300, 40), (21, 500)])
def test_random_resized_crop_draws_as_torchvision_does(image_size):
    step, reference, image = RandomResizedCrop(8), v2.RandomResizedCrop(8), torch.empty(1, *image_size)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        expected = np.array([list(reference.make_params([image]).values()) for _ in SEEDS])
    actual = np.array([draw_window(step, image_size, seed) for seed in SEEDS])
    actual, expected = (np.c_[windows, windows[:, 2] / windows[:, 3]] for windows in (actual, expected))
    assert ks_2samp(actual, expected, method="asymp").pvalue.min() > 0.001


@pytest.mark.parametrize(("size", "tops"), [((2, 3), [0, 1, 2]), ((6, 3), [-2, -1, 0])])
def test_random_crop_takes_every_position_equally_often(size, tops):
    image = np.arange(1, 21, dtype=np.uint8).reshape(4, 5, 1)
    padded = np.pad(image, [(2, 2), (0, 0), (0, 0)])
    windows = {padded[top + 2 :, left:][: size[0], :3].tobytes() for top in tops for left in range(3)}
    step = RandomCrop(size, pad_if_needed=True, masks="mask")
    results = [apply_step(step, {"image": image, "mask": image}, seed) for seed in SEEDS[:900]]
    counts = Counter(result["image"].tobytes() for result in results)
    assert counts.keys() == windows
    assert 65 < min(counts.values()) <= max(counts.values()) < 135
    assert all(np.array_equal(result["image"], result["mask"]) for result in results)


def test_flip():
    sample = create_scene()
    flipped = apply_step(RandomHorizontalFlip(1, **FIELDS), sample)
    assert_like_torchvision(flipped, sample, v2.functional.horizontal_flip, stretch=(1, -1))
    assert_same(apply_step(RandomHorizontalFlip(0, **FIELDS), sample), sample)


@pytest.mark.parametrize("p", [0, 0.2, 0.5, 1])
def test_flips_are_the_decisions_of_apply(p):
    step, image = RandomHorizontalFlip(p), np.uint8([[[0], [1]]])
    seeds = np.concatenate([SEEDS, np.uint64([0, 2**63 - 1, 2**63, 2**64 - 1])])
    decisions = step.draw_flips(seeds)
    assert decisions.tolist() == [
        bool(apply_step(step, {"image": image}, seed)["image"][0, 0, 0]) for seed in seeds.tolist()
    ]
    assert decisions.mean() == pytest.approx(p, abs=0.04 if 0 < p < 1 else 0)


@given(sizes, sides, sizes, st.sampled_from(["bilinear", "bicubic"]))
def test_fused_resize_and_crop_equal_the_two_steps(image_size, size, crop, interpolation):
    sample, resize, crop = create_scene(*image_size), Resize(size, interpolation, **FIELDS), CenterCrop(crop, **FIELDS)
    assert_same(apply_step(resize.fuse(crop), sample), apply_step(crop, apply_step(resize, sample)))
    assert_same(apply_step(crop.fuse(resize), sample), apply_step(resize, apply_step(crop, sample)))


def test_only_a_center_crop_of_the_same_fields_is_fused():
    assert Resize(8).fuse(RandomCrop(4)) is None
    assert Resize(8).fuse(CenterCrop(4, masks="mask")) is None
    assert Resize(8).fuse(CenterCrop(6)).fuse(CenterCrop(4)) is None


@pytest.mark.parametrize("order", ["yx", "xy"])
def test_flow_still_leads_from_one_frame_to_the_next(order):
    video = np.zeros((2, 20, 20, 1), np.uint8)
    video[0, 4, 6] = video[1, 7, 11] = 255
    sample = {"video": video, "flow": np.tile(np.int16([3, 5] if order == "yx" else [5, 3]), (20, 20, 1))}
    fields = {"images": "video", "flows": "flow", "flow_order": order}
    result = apply_step(RandomHorizontalFlip(1, **fields), apply_step(Resize([40, 60], "nearest", **fields), sample))
    start, end = (np.argwhere(frame[..., 0])[0] for frame in result["video"])
    assert result["flow"][tuple(start)].tolist() == (end - start).tolist()[:: 1 if order == "yx" else -1]


def test_quantized_flow_spans_its_range():
    sample = {"forward_flow": np.uint16([[[0, 65535], [13107, 13107]]]), "metadata": {"forward_flow_range": [-2, 8]}}
    result = apply_step(DequantizeFlow(), sample)
    np.testing.assert_allclose(result["forward_flow"], np.float32([[[-2, 8], [0, 0]]]), atol=1e-6, strict=True)
    with pytest.raises(SampleError, match="uint16"):
        apply_step(DequantizeFlow(), result)
    with pytest.raises(SampleError, match="'forward_flow_range'"):
        apply_step(DequantizeFlow(), sample | {"metadata": {}})


STEPS = [CenterCrop, Resize, RandomCrop, RandomResizedCrop, lambda _, **fields: RandomHorizontalFlip(1, **fields)]


@pytest.mark.parametrize("create", STEPS)
def test_no_instances_and_empty_boxes(create):
    step = create(16, masks=["stored", "plain"], boxes=["none", "placeholder"])
    sample = create_scene() | {"stored": np.zeros((0, 30, 40, 1), np.uint8), "plain": np.zeros((0, 30, 40), bool)}
    result = apply_step(step, sample | {"none": [], "placeholder": np.full((1, 4), -1)})
    size = result["image"].shape[:2]
    assert (result["stored"].shape, result["plain"].shape, result["none"].shape) == ((0, *size, 1), (0, *size), (0, 4))
    np.testing.assert_array_equal(result["placeholder"], np.full((1, 4), -1, np.float32), strict=True)


@pytest.mark.parametrize("create", STEPS)
def test_results_depend_on_the_seed_alone(create):
    sample, step = create_scene(), create(OmegaConf.create([16, 12]), **OmegaConf.create(FIELDS))
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    tensors = {field: torch.tensor(array) for field, array in sample.items()}
    assert_same(apply_step(pickle.loads(pickle.dumps(step)), tensors, 5), apply_step(step, sample, 5))
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert b"omegaconf" not in pickle.dumps(step)
    assert step.is_deterministic != step.random and step.releases_gil and not step.uses_global_rng


def test_masks_alone_give_the_size():
    sample = create_scene()
    for field in FIELDS["masks"]:
        alone, together = (
            apply_step(Resize(9, images=[], masks=field), sample),
            apply_step(Resize(9, masks=field), sample),
        )
        np.testing.assert_array_equal(alone[field], together[field])


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("image", np.zeros((3, 30, 40), np.uint8), "channels last"),
        ("image", np.zeros((30, 40), np.uint8), "an image or a video"),
        ("image", b"\xff\xd8", "holds bytes"),
        ("video", np.zeros((2, 31, 40, 3), np.uint8), "height and width of 'image'"),
        ("ids", np.zeros((30, 40, 3), np.uint8), "ids: labels"),
        ("stack", np.zeros((2, 40, 30, 1), np.uint8), "the image's size"),
        ("boxes", np.zeros((2, 5)), "boxes"),
        ("flow", np.zeros((30, 40, 2), np.uint16), "quantization"),
    ],
)
def test_wrong_data_is_named(field, value, message):
    with pytest.raises(SampleError, match=f"field '{field}'.*{message}"):
        apply_step(Resize(8, **FIELDS), create_scene() | {field: value})


def test_random_crop_refuses_a_smaller_image():
    with pytest.raises(SampleError, match=r"30x40.*pad_if_needed"):
        apply_step(RandomCrop(31), create_scene())


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: CenterCrop(0), "size.? must"),
        (lambda: CenterCrop("224"), "size.? must"),
        (lambda: RandomCrop([1, 2, 3]), "size.? must"),
        (lambda: Resize(8.5), "size.? must"),
        (lambda: Resize(8, "bicubik"), "Did you mean 'bicubic'"),
        (lambda: Resize(8, max_size=8), "'max_size'"),
        (lambda: Resize([8, 8], max_size=20), "'max_size'"),
        (lambda: Resize(8, masks="image"), "'image' twice"),
        (lambda: Resize(8, images=[], boxes="boxes"), "give the size"),
        (lambda: Resize(8, flow_order="uv"), "'flow_order'"),
        (lambda: RandomResizedCrop(8, scale=[1, 0.5]), "'scale'"),
        (lambda: RandomResizedCrop(8, ratio=[0, 1]), "'ratio'"),
        (lambda: RandomHorizontalFlip(50), "'p'"),
    ],
)
def test_wrong_arguments_are_named(create, message):
    with pytest.raises(ConfigError, match=message):
        create()
