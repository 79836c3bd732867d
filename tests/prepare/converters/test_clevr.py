from ocldata.prepare.run import prepare_dataset
from tests.support.prepared import (
    encode_image,
    generate_noise,
    read_split,
    write_files,
)


def test_clevr_v1_pairs_images_with_scenes(tmp_path):
    names = [f"CLEVR_train_00000{number}.png" for number in range(3)]
    files = {f"images/train/{name}": encode_image(generate_noise(seed)) for seed, name in enumerate(names)}
    files["scenes/CLEVR_train_scenes.json"] = {"scenes": [{"image_filename": name} for name in reversed(names)]}
    prepare_dataset("clevr_v1", tmp_path, source=write_files(tmp_path / "in", files))
    expected = {"image.png": encode_image(generate_noise(1)), "scene": {"image_filename": names[1]}}
    assert read_split(tmp_path / "clevr_v1/val") == {"CLEVR_train_000001": expected}


def test_clevrer_keys_start_at_zero_in_each_split(tmp_path):
    files = {}
    for number in (0, 1, 10_000, 10_007, 15_000):
        files[f"videos/x/video_{number:05d}.mp4"] = b"clip %d" % number
        files[f"annotations/x/annotation_{number:05d}.json"] = {"scene_index": number}
    manifest = prepare_dataset("clevrer", tmp_path, source=write_files(tmp_path / "in", files))
    assert manifest.counts == {"train": 2, "validation": 2}
    expected = {"video.mp4": b"clip 10007", "annotation": {"scene_index": 10_007}}
    assert read_split(tmp_path / "clevrer/validation")["7"] == expected
