"""A directory of classes that is read in place."""

from ocldata import DirectoryDataModule, transforms
from tests.support.prepared import encode_image, generate_noise, write_files


def write_data(directory):
    images = {f"class{seed % 3}/{seed}.png": encode_image(generate_noise(seed, 8, 10, 3)) for seed in range(23)}
    rows = "".join(f"{name},{index}\n" for index, name in enumerate(images))
    write_files(directory, images | {"metadata.csv": f"file_name,number\n{rows}".encode()})


def create_classes(directory, **options):
    steps = {"t10": transforms.Resize(6), "t20": transforms.RandomCrop(4)}
    return DirectoryDataModule(directory, train_transforms=steps, fields=["label", "number"], **options)
