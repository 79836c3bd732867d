"""Loader configurations whose batches are recorded. They use only API that release eaaf59c documents."""

import copy
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import ocldata
from ocldata import transforms as T
from ocldata.collate import Pad
from tests.golden import user_code
from tests.golden.digests import summarize_epoch

RECORDED_DIRECTORY = Path(__file__).parent / "recorded"


@dataclass(frozen=True)
class Scenario:
    """A datamodule and how to iterate over it.

    Args:
        source: A directory of `write_inputs`, an absolute path, "dummy", or a mixture's scenarios by name.
        transforms: The chain, which gets the keys t10, t20 and so on.
        options: Further arguments of the datamodule.
        method: The datamodule's method that returns the iterable.
        epoch_count: The number of epochs.
        world_size: The number of ranks.
        approximate_fields: Fields that are interpolated in floating point, whose last bits depend on the CPU.
    """

    source: str | Path | dict[str, Scenario]
    transforms: list = field(default_factory=list)
    options: dict = field(default_factory=dict)
    method: str = "train_dataloader"
    epoch_count: int = 2
    world_size: int = 1
    approximate_fields: tuple[str, ...] = ()

    def create_datamodule(self, root, num_workers=0):
        options = {"batch_size": 4, "seed": 7, "num_workers": num_workers} | copy.deepcopy(self.options)
        if isinstance(self.source, dict):
            datasets = {name: scenario.create_datamodule(root) for name, scenario in self.source.items()}
            return ocldata.MixedDataModule(datasets, **options)
        for argument in ("train_transforms", "eval_transforms"):
            options[argument] = {f"t{index}0": step for index, step in enumerate(copy.deepcopy(self.transforms), 1)}
        if self.source == "dummy":
            return ocldata.DummyDataModule(**options)
        datamodule_class = ocldata.ArrowDataModule if self.source == "tables" else ocldata.WebdatasetDataModule
        return datamodule_class(*[str(root / self.source)] * 3, **options)

    def run(self, root, num_workers=0, state=None):
        """One summary per rank and epoch. With `state`, each loader resumes from it."""
        summaries = {}
        for rank in range(self.world_size):
            with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(self.world_size)):
                datamodule = self.create_datamodule(root, num_workers)
                create_iterable = getattr(datamodule, self.method)
                loader = create_iterable() if self.method.endswith("dataloader") else None
                if state is not None:
                    loader.load_state_dict(state)
                for epoch in range(self.epoch_count):
                    batches = create_iterable() if loader is None else loader
                    summaries[f"rank {rank}, epoch {epoch}"] = summarize_epoch(batches, self.approximate_fields)
                datamodule.close()
        return summaries


def define(source, *transforms, **options):
    return Scenario(source, list(transforms), options)


def apply_to_image(function, **options):
    return T.SimpleTransform({"image": function}, **options)


ANNOTATIONS = {"masks": ["mask", "instances"], "boxes": ["boxes"], "flows": ["flow"]}
CLIP_FIELDS = ["video", "mask"]
CLIP = {"images": ["video"], "masks": ["mask"]}
WIDE_DTYPES = {"images": ["depth", "radiance"]}
MEDIA = RECORDED_DIRECTORY / "media.tar"
ADD_DRAWS = T.Map(user_code.add_draws, ["label"])
ADD_BATCH_DRAWS = T.Map(user_code.add_batch_draws, ["label"], batch_transform=True)
KEEP_EVEN_LABELS = T.Filter(user_code.is_even, ["label"])
NORMALIZE = T.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
AUGMENT = (T.RandomCrop(8), T.RandomHorizontalFlip(), NORMALIZE)
WINDOWS = T.SpatialSlidingWindow([8, 6], [6, 4], [1, 1, 1, 1], CLIP_FIELDS)
DUMMY = {
    "data_shapes": {"image": [6, 6, 3], "flag": [2], "noise": [3], "small": [2], "large": [2], "mask": [3, 4, 4]},
    "data_types": {
        "image": "image",
        "flag": "binary",
        "noise": "uniform",
        "small": "categorical_5",
        "large": "categorical_10_1000",
        "mask": "mask",
    },
}
LARGE_DUMMY = {"data_shapes": {"frames": [3]}, "data_types": {"frames": "image"}, "train_size": 150, "batch_size": 50}
MEMBERS = {"first": define("labeled", KEEP_EVEN_LABELS, fields=["image"]), "second": define("named", seed=3)}

ORDERS = {
    "shuffled": define("labeled"),
    "shuffled_default_seed": define("labeled", seed=None),
    "shuffled_large_seed": define("named", seed=2**40 + 1, batch_size=3),
    "shuffled_ignores_buffer_size": define("labeled", shuffle_buffer_size=4),
    "shuffled_many_samples": define("dummy", **LARGE_DUMMY),
    "stored_order": define("labeled", shuffle_train=False),
    "subset_range": define("labeled", train_subset={"skip": 2, "first": 13}),
    "subset_fraction": define(
        "labeled", KEEP_EVEN_LABELS, ADD_DRAWS, train_subset={"fraction": [0.2, 0.9], "seed": 5}, batch_size=2
    ),
    "filter": define("labeled", KEEP_EVEN_LABELS, *AUGMENT),
    "filter_after_resize": define("labeled", T.Resize(6), T.Filter(user_code.has_even_first_element, ["image"])),
    "compressed": define("compressed", ADD_DRAWS),
    "compressed_many_shards": define("compressed_many", batch_size=10),
    "compressed_two_shards": define("compressed_pair"),
    "compressed_buffer": define("compressed", shuffle_buffer_size=9),
    "compressed_lanes": define("compressed", download_lanes=5),
    "compressed_buffer_and_lanes": define("compressed", shuffle_buffer_size=6, download_lanes=3),
    "compressed_filter": define("compressed", KEEP_EVEN_LABELS, download_lanes=2),
    "compressed_stored_order": define("compressed_pair", shuffle_train=False),
    "mixture": define(MEMBERS),
    "mixture_weights": define(MEMBERS, weights={"first": 1, "second": 2.5}, epoch_size=17),
    "mixture_stored_order": define(MEMBERS, shuffle_train=False),
    "mixture_of_source_kinds": define(
        {
            "windowed": define("compressed_pair", T.Resize(6), NORMALIZE),
            "local": define("named", T.Resize(6), NORMALIZE),
        },
        weights={"windowed": 3, "local": 1},
    ),
    "poisson": define("labeled", *AUGMENT, sampling="poisson", fields=["label"]),
    "poisson_empty_batches": define("sequences", sampling="poisson", batch_size=1, collate="pad"),
    "poisson_filter": define("labeled", KEEP_EVEN_LABELS, sampling="poisson"),
    "poisson_table": define("tables", sampling="poisson", batch_size=2, collate="pad", fields=["tokens", "text"]),
    "poisson_mixture": define(MEMBERS, sampling="poisson"),
    "skip_decoding_errors": define("corrupt", *AUGMENT, on_error="skip"),
    "skip_transform_errors": define(
        "labeled", T.SimpleTransform({"label": user_code.reject_label_four}), ADD_DRAWS, on_error="skip"
    ),
}

EXPANSIONS = {
    "slices": define("clips", T.SampleSlices(3, CLIP_FIELDS), fields=["label"]),
    "slices_all": define("clips", T.SampleSlices(-1, CLIP_FIELDS, shuffle_buffer_size=6)),
    "slices_many_samples": define("dummy", T.SampleSlices(2, ["frames"], shuffle_buffer_size=20), **LARGE_DUMMY),
    "slices_text_keys": define("named_clips", T.SampleSlices(2, CLIP_FIELDS, seed=11)),
    "slices_per_epoch": replace(
        define("clips", T.SampleSlices(3, CLIP_FIELDS, per_epoch=True), ADD_DRAWS), epoch_count=3
    ),
    "slices_compressed": define("compressed_clips", T.SampleSlices(3, CLIP_FIELDS, shuffle_buffer_size=5), ADD_DRAWS),
    "slices_stored_order": define("clips", T.SampleSlices(2, CLIP_FIELDS), shuffle_train=False),
    "slices_after_random_step": define("clips", T.RandomCrop(6, **CLIP), T.SampleSlices(3, CLIP_FIELDS)),
    "slices_before_random_step": define("clips", T.SampleSlices(3, CLIP_FIELDS), T.RandomResizedCrop(6, **CLIP)),
    "slices_then_filter": define(
        "clips", T.SampleSlices(-1, CLIP_FIELDS), T.Filter(user_code.has_even_first_element, ["video"]), ADD_DRAWS
    ),
    "chunks": define("clips", T.SplitConsecutive(2, CLIP_FIELDS), T.RandomHorizontalFlip(**CLIP)),
    "chunks_keep_last": define("clips", T.SplitConsecutive(3, CLIP_FIELDS, drop_last=False), collate="pad"),
    "random_chunk": define("clips", T.SampleConsecutive(2, CLIP_FIELDS), batch_size=2),
    "sliding_windows": define("clips", WINDOWS, T.RandomCrop(4, **CLIP), collate="pad"),
    "nested_expansions": define("clips", T.SplitConsecutive(2, CLIP_FIELDS), T.SampleSlices(1, CLIP_FIELDS), WINDOWS),
    "nested_expansions_with_random_steps": define(
        "clips",
        T.RandomHorizontalFlip(**CLIP),
        T.SplitConsecutive(2, CLIP_FIELDS, shuffle_buffer_size=4),
        T.RandomCrop(6, **CLIP),
        T.SampleSlices(-1, CLIP_FIELDS, shuffle_buffer_size=8),
        T.RandomResizedCrop(4, **CLIP),
        ADD_DRAWS,
    ),
}

SOURCES = {
    "table_columns": define("tables", fields=["label", "score", "text", "vector", "answer", "tags"]),
    "table_ragged": define("tables", fields=["tokens", "spans", "objects"], collate="pad"),
    "table_lengths": define(
        "tables",
        fields=["tokens"],
        collate=Pad(values={"tokens": -100}, lengths=["tokens"]),
        dtypes={"tokens": "int64"},
    ),
    "table_images": define("tables", T.Resize(9), *AUGMENT, fields=["label"]),
    "table_sample_transform": define("tables", ADD_DRAWS, collate="pad"),
    "table_batch_transform": define("tables", KEEP_EVEN_LABELS, ADD_BATCH_DRAWS, fields=["tokens"], collate="pad"),
    "dummy": define("dummy", **DUMMY),
    "dummy_transforms": define("dummy", T.RandomCrop(4), NORMALIZE, **DUMMY),
    "jpeg_resize_and_crop": define(MEDIA, T.Resize(20), T.CenterCrop(16), NORMALIZE, batch_size=2),
    "jpeg_random_resized_crop": define(MEDIA, T.RandomResizedCrop(12), *AUGMENT[1:], batch_size=2),
    "png_labels": define(MEDIA, fields=["mask"], decode={"mask": "labels"}, batch_size=2, collate="pad"),
    "video_decoder": define(MEDIA, T.VideoDecoder(["video"], stride=2), batch_size=2),
    "video_random_window": define(MEDIA, T.DecodeRandomWindow(2, ["video"], stride=2), batch_size=2),
    "video_random_strided_window": define(MEDIA, T.DecodeRandomStridedWindow(2, ["video"]), batch_size=2),
}

BUILT_IN_TRANSFORMS = {
    "random_crop": define("annotated", T.RandomCrop([12, 14])),
    "random_crop_annotations": define("annotated", T.RandomCrop([12, 14], **ANNOTATIONS)),
    "random_crop_padding": define("annotated", T.RandomCrop(22, pad_if_needed=True, **ANNOTATIONS)),
    "random_resized_crop": define("annotated", T.RandomResizedCrop(12), *AUGMENT[1:]),
    "random_resized_crop_annotations": define(
        "annotated", T.RandomResizedCrop([10, 14], [0.3, 1], [0.5, 2], "bicubic", **ANNOTATIONS)
    ),
    "random_resized_crop_fallback": define("annotated", T.RandomResizedCrop(8, [0.9, 1], [3, 4])),
    "flip_annotations": define("annotated", T.RandomHorizontalFlip(0.6, flow_order="xy", **ANNOTATIONS), collate="pad"),
    "resize_and_center_crop": define("annotated", T.Resize(14, **ANNOTATIONS), T.CenterCrop(12, **ANNOTATIONS)),
    "segmentation_chain": define(
        "annotated",
        T.Resize(16, masks=["mask"]),
        T.RandomCrop(12, masks=["mask"]),
        T.OneHotMasks("mask", classes=4),
        T.RandomHorizontalFlip(masks=["mask"]),
        T.BoxesFromMasks(),
        NORMALIZE,
        dtypes={"mask": "float32"},
    ),
    "field_operations": define(
        "annotated",
        T.OneHotMasks("instances"),
        T.DuplicateFields({"image": "view"}),
        T.RandomCrop(8),
        T.RandomCrop(8, images=["view"]),
        T.Rename({"instances": "target"}),
        T.Select(["image", "view", "target"]),
        collate="pad",
    ),
    "uint16_and_float_exact": define(
        "annotated",
        T.RandomResizedCrop(14, interpolation="nearest-exact", **WIDE_DTYPES),
        T.RandomCrop(10, **WIDE_DTYPES),
        T.RandomHorizontalFlip(**WIDE_DTYPES),
        T.Normalize("depth"),
    ),
    "uint16_and_float_interpolated": replace(
        define("annotated", T.Resize(16, "bicubic", **WIDE_DTYPES), T.RandomResizedCrop(10, **WIDE_DTYPES)),
        approximate_fields=("depth", "radiance"),
    ),
    "video_with_flow": define(
        "clips",
        T.DequantizeFlow(),
        T.RandomResizedCrop(6, flows=["forward_flow"], **CLIP),
        T.RandomHorizontalFlip(flows=["forward_flow"], **CLIP),
        T.Select([*CLIP_FIELDS, "forward_flow"]),
        T.Normalize("video"),
        batch_size=2,
        collate="pad",
    ),
    "point_clouds": define(
        "clouds",
        T.RemapLabels({0: -1, 1: 5, 2: 0}),
        T.RandomRotatePoints(),
        T.RandomScalePoints(),
        T.Voxelize(4.0, labels=["labels"]),
        collate="sparse",
    ),
    "padding": define("sequences", collate="pad"),
    "dtypes": define("sequences", use_autopadding=True, dtypes={"integers": "int32", "grid": "bfloat16"}),
    "dtypes_after_normalize": define("labeled", *AUGMENT, dtypes={"floats": "float16"}),
}

USER_CODE = {
    "global_generators": define("labeled", ADD_DRAWS, apply_to_image(user_code.add_noise_in_place)),
    "one_callable_per_field": define(
        "annotated", T.SimpleTransform(dict.fromkeys(["mask", "image"], user_code.add_noise_in_place)), collate="pad"
    ),
    "pure_callable": define("labeled", apply_to_image(user_code.invert_image), *AUGMENT),
    "torchvision_v1": define(
        "annotated",
        apply_to_image(
            v1.Compose([v1.ToPILImage(), v1.Resize(14), v1.RandomCrop(10), v1.RandomHorizontalFlip(), v1.ToTensor()])
        ),
    ),
    "torchvision_v2": define(
        "annotated",
        apply_to_image(
            v2.Compose(
                [
                    v2.ToImage(),
                    v2.Resize(14),
                    v2.RandomResizedCrop(10),
                    v2.RandomVerticalFlip(),
                    v2.ToDtype(torch.float32, scale=True),
                    v2.Normalize([0.5] * 3, [0.25] * 3),
                ]
            )
        ),
    ),
    "torchvision_v2_random_start": define(
        "annotated", apply_to_image(v2.Compose([v2.ToImage(), v2.RandomResizedCrop(10), v2.RandomInvert()]))
    ),
    "user_step": define("labeled", user_code.StoreSeed(), *AUGMENT),
    "batch_transform": define("labeled", ADD_BATCH_DRAWS, apply_to_image(user_code.permute_rows, batch_transform=True)),
    "batch_transform_after_normalize": define(
        "labeled", *AUGMENT, apply_to_image(user_code.permute_rows, batch_transform=True), ADD_BATCH_DRAWS
    ),
    "user_collate": define("labeled", *AUGMENT, collate=user_code.collate_with_draws),
    "streaming_transform": define("labeled", T.RandomCrop(9), user_code.WithPrevious(), *AUGMENT, ADD_DRAWS),
    "streaming_batch_transform": define("named", *AUGMENT, user_code.RepeatBatches(), batch_size=3),
    "streaming_filter": define("labeled", T.RandomCrop(8), T.Filter(user_code.has_even_first_element, ["image"])),
}

SCENARIOS = ORDERS | EXPANSIONS | SOURCES | BUILT_IN_TRANSFORMS | USER_CODE


def create_variants(names, suffix, options=None, **changes):
    return {
        f"{name}-{suffix}": replace(SCENARIOS[name], options=SCENARIOS[name].options | (options or {}), **changes)
        for name in names
    }


SCENARIOS |= {
    **create_variants(
        ["filter", "compressed", "slices", "mixture_weights", "poisson", "skip_decoding_errors", "batch_transform"],
        "three_ranks",
        {"global_batch_size": 6},
        world_size=3,
    ),
    **create_variants(
        ["shuffled", "table_ragged", "mixture"], "val_three_ranks", method="val_dataloader", world_size=3
    ),
    **create_variants(["compressed_two_shards", "slices", "dummy"], "val", method="val_dataloader"),
    # The release draws differently in each evaluation epoch, which is a bug, so only the first is recorded.
    **create_variants(["global_generators", "video_random_window"], "val", method="val_dataloader", epoch_count=1),
    **create_variants(["random_crop_annotations", "dummy"], "test", method="test_dataloader", epoch_count=1),
    **create_variants(
        ["filter", "slices", "table_sample_transform", "padding", "point_clouds", "streaming_transform", "mixture"],
        "samples",
        method="train_data_iterator",
    ),
    **create_variants(["shuffled"], "val_samples", method="val_data_iterator", world_size=3, epoch_count=1),
    **create_variants(["table_ragged"], "test_samples", method="test_data_iterator", epoch_count=1),
}

RESUMED_SCENARIO_NAMES = (
    "filter",
    "subset_fraction",
    "stored_order",
    "compressed",
    "compressed_buffer_and_lanes",
    "nested_expansions_with_random_steps",
    "slices_compressed",
    "mixture_weights",
    "poisson",
    "dummy",
    "compressed-three_ranks",
)
"""Each has a recorded loader state, saved after the first batch of the second epoch."""
