"""The input data of the golden scenarios. Any change here requires a new recording.

Values come from SHAKE-128, so they do not depend on a library's random generator.
"""

import hashlib
import io
import json
import math
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def generate_array(name, shape, dtype=np.uint8, modulus=None):
    """Pseudo-random integers that depend on `name` alone."""
    data = hashlib.shake_128(name.encode()).digest(math.prod(shape) * np.dtype(dtype).itemsize)
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return array if modulus is None else array % modulus


def generate_floats(name, shape):
    """Multiples of 1/16 in [-8, 8), which float16 holds exactly."""
    return generate_array(name, shape, np.int8).astype(np.float32) / 16


def encode_image(pixels, image_format="PNG"):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, image_format)
    return stream.getvalue()


def encode_member(suffix, value):
    if isinstance(value, bytes):
        return value
    if suffix.endswith(".npy"):
        stream = io.BytesIO()
        np.save(stream, value)
        return stream.getvalue()
    return (json.dumps(value) if suffix.endswith(".json") else str(value)).encode()


def write_shard(path, indices, create_sample, key_format="{}"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w", format=tarfile.USTAR_FORMAT) as tar:
        for index in indices:
            for suffix, value in create_sample(index).items():
                payload = encode_member(suffix, value)
                header = tarfile.TarInfo(f"{key_format.format(index)}.{suffix}")
                header.size = len(payload)
                tar.addfile(header, io.BytesIO(payload))


def write_shards(directory, shard_sizes, create_sample, extension="tar", key_format="{}"):
    for shard_index, size in enumerate(shard_sizes):
        start = sum(shard_sizes[:shard_index])
        write_shard(directory / f"{shard_index}.{extension}", range(start, start + size), create_sample, key_format)


def create_labeled_sample(index):
    return {"image.npy": generate_array(f"image {index}", (10, 12, 3)), "label.cls": index % 5}


def create_corrupt_sample(index):
    return create_labeled_sample(index) | ({"image.npy": b"not an array"} if index in (2, 3, 11) else {})


def create_annotated_sample(index):
    """Images of each dtype with masks, boxes and flow. The size differs between samples."""
    size = (18 + index % 3 * 3, 26 - index % 4 * 2)
    return {
        "image.npy": generate_array(f"image {index}", (*size, 3)),
        "depth.npy": generate_array(f"depth {index}", (*size, 1), np.uint16),
        "radiance.npy": generate_floats(f"radiance {index}", (*size, 3)),
        "mask.npy": generate_array(f"mask {index}", (*size, 1), modulus=4),
        "instances.npy": generate_array(f"instances {index}", (3, *size, 1), modulus=2) * 255,
        "boxes.npy": np.array([[1, 2, 9, 8 + index], [index, 0, 19, 5], [-1, -1, -1, -1]], np.float32),
        "flow.npy": generate_floats(f"flow {index}", (*size, 2)),
    }


def create_clip_sample(index):
    frame_count = 4 + index % 3
    return {
        "video.npy": generate_array(f"video {index}", (frame_count, 8, 12, 3)),
        "mask.npy": generate_array(f"mask {index}", (frame_count, 8, 12, 1), modulus=3),
        "forward_flow.npy": generate_array(f"flow {index}", (frame_count, 8, 12, 2), np.uint16),
        "metadata.json": {"forward_flow_range": [-2.0, 2.0 + index]},
        "label.cls": index,
    }


def create_sequence_sample(index):
    return {
        "tokens.npy": generate_array(f"tokens {index}", (1 + index * 3 % 7,), np.int16),
        "grid.npy": generate_floats(f"grid {index}", (1 + index % 3, 1 + index % 2)).astype(np.float16),
        "caption.txt": f"caption {index}",
        "info.json": {"score": index / 4, "count": index, "name": f"n{index}"},
    }


def create_cloud_sample(index):
    return {
        "points.npy": generate_floats(f"points {index}", (30 + index, 4)),
        "labels.npy": generate_array(f"labels {index}", (30 + index,), np.uint16, modulus=3),
    }


def write_tables(directory):
    """13 rows, in one Arrow IPC file and one Parquet file."""
    rows = range(13)
    box_type = pa.struct([("category", pa.int8()), ("box", pa.list_(pa.float32(), 4))])
    images = [{"bytes": encode_image(generate_array(f"image {row}", (10, 12, 3))), "path": None} for row in rows]
    columns = {
        "label": pa.array([row % 5 for row in rows], pa.int32()),
        "score": pa.array([row / 8 for row in rows], pa.float32()),
        "text": [f"text {row}" for row in rows],
        "tags": [[f"tag {index}" for index in range(row % 3)] for row in rows],
        "vector": pa.array([[row, -row, 0.5] for row in rows], pa.list_(pa.float64(), 3)),
        "tokens": pa.array([list(range(row, row + 1 + row % 4)) for row in rows], pa.list_(pa.int16())),
        "spans": pa.array([[[row] * (1 + row % 2), [1, 2, 3]] for row in rows], pa.list_(pa.list_(pa.int32()))),
        "answer": [{"start": row, "text": f"answer {row}"} for row in rows],
        "objects": pa.array(
            [[{"category": index, "box": [row, index, 2, 3]} for index in range(row % 3)] for row in rows],
            pa.list_(box_type),
        ),
        "image": pa.array(images, pa.struct([("bytes", pa.binary()), ("path", pa.string())])),
    }
    features = json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})
    table = pa.table(columns, metadata={"huggingface": features})
    directory.mkdir(parents=True)
    with pa.ipc.new_file(directory / "0.arrow", table.schema) as writer:
        writer.write_table(table.slice(0, 8), max_chunksize=3)
    pq.write_table(table.slice(8), directory / "1.parquet", use_compliant_nested_type=False)


def write_inputs(root):
    write_shards(root / "labeled", [7, 3, 9], create_labeled_sample)
    write_shards(root / "named", [4, 3], create_labeled_sample, key_format="set/item-{}")
    write_shards(root / "compressed", [4, 2, 5, 3, 4, 3, 2, 4, 3], create_labeled_sample, "tar.gz")
    write_shards(root / "compressed_pair", [7, 6], create_labeled_sample, "tar.gz")
    write_shards(root / "compressed_many", [1, 2] * 20, create_labeled_sample, "tar.gz")
    write_shards(root / "corrupt", [7, 7], create_corrupt_sample)
    write_shards(root / "annotated", [5, 4], create_annotated_sample)
    write_shards(root / "clips", [3, 2], create_clip_sample)
    write_shards(root / "named_clips", [3, 2], create_clip_sample, key_format="clip-{}")
    write_shards(root / "compressed_clips", [2, 1, 2, 2], create_clip_sample, "tar.gz")
    write_shards(root / "sequences", [5, 4], create_sequence_sample)
    write_shards(root / "clouds", [4, 4], create_cloud_sample)
    write_tables(root / "tables")
    return root
