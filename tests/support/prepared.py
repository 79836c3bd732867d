"""Read what `ocldata prepare` wrote with the standard library, and make its inputs."""

import gzip
import io
import json
import tarfile
import zipfile

import numpy as np
from PIL import Image


def read_split(directory):
    """Key to field to value. Arrays, JSON and classes are decoded; anything else keeps its suffix and its bytes."""
    samples = {}
    for shard in sorted(directory.glob("shard-*.tar")):
        with tarfile.open(shard) as tar:
            for member in tar:
                parent, slash, base = member.name.rpartition("/")
                key, _, name = base.partition(".")
                value = tar.extractfile(member).read()
                if name.endswith(".gz"):
                    name, value = name.removesuffix(".gz"), gzip.decompress(value)
                if name.endswith(".npy"):
                    name, value = name.removesuffix(".npy"), np.load(io.BytesIO(value))
                elif name.endswith((".json", ".cls")):
                    name, value = name.rpartition(".")[0], json.loads(value)
                samples.setdefault(parent + slash + key, {})[name] = value
    return samples


def read_shard_bytes(directory):
    """The bytes of the shards and their indexes."""
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("shard-*")}


def encode_image(pixels, image_format="PNG", orientation=None):
    image, stream = Image.fromarray(np.asarray(pixels)), io.BytesIO()
    exif = Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    image.save(stream, image_format, **({"exif": exif} if orientation else {}))
    return stream.getvalue()


def generate_noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape or (6, 8, 3), np.uint8)


def write_files(directory, files):
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return directory


def create_zip(files):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data if isinstance(data, bytes) else json.dumps(data))
    return stream.getvalue()


def encode_palette_png(ids):
    image = Image.fromarray(ids)
    image.putpalette(generate_noise(0, 768).tobytes())
    image.save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def list_visible_names(directory):
    return sorted(path.name for path in directory.glob("[!.]*"))


def assert_arrays_equal(sample, arrays):
    for name, values in arrays.items():
        np.testing.assert_array_equal(sample[name], values, err_msg=name, strict=True)
