"""Writes tests/golden/recorded with release eaaf59c. To record again, run from the repository root:

    git worktree add --detach ../release eaaf59c
    PYTHONPATH=../release:. python -P -m tests.golden.record

Binary files that exist are kept, because their bytes depend on the encoders' versions. Delete one to write it again.
"""

import io
import json
import os
import sys
import tempfile
from pathlib import Path

import av

import ocldata
from ocldata.prepare.run import prepare_dataset
from ocldata.sources.shards import publish_index
from tests.golden import stored_formats
from tests.golden.digests import summarize_epoch
from tests.golden.inputs import create_labeled_sample, encode_image, generate_array, write_inputs, write_shard
from tests.golden.scenarios import MEDIA, RECORDED_DIRECTORY, RESUMED_SCENARIO_NAMES, SCENARIOS


def encode_video(frames):
    """PNG frames in a QuickTime container: lossless RGB, so decoding involves no color conversion."""
    output = io.BytesIO()
    with av.open(output, "w", format="mov") as container:
        stream = container.add_stream("png", rate=10, height=frames.shape[1], width=frames.shape[2], pix_fmt="rgb24")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return output.getvalue()


def create_media_sample(index):
    return {
        "image.jpg": encode_image(generate_array(f"image {index}", (24 + 8 * index, 37, 3)), "JPEG"),
        "mask.png": encode_image(generate_array(f"mask {index}", (6, 5 + index), modulus=3)),
        "video.mov": encode_video(generate_array(f"video {index}", (8, 4, 6, 3))),
    }


def write_published_shards():
    for index, name in enumerate(stored_formats.PUBLISHED_SHARDS):
        path = stored_formats.PUBLISHED_DIRECTORY / name
        write_shard(path, range(3 * index, 3 * index + 3), create_labeled_sample)
        publish_index(path)


def write_prepared_dataset(name, source_directory):
    for index in range(6):
        split, class_name = "train" if index < 4 else "val", ("cat", "dog")[index % 2]
        image = encode_image(generate_array(f"image {index}", (8, 10, 3)))
        mask = encode_image(generate_array(f"mask {index}", (8, 10), modulus=3))
        files = {f"{split}/{class_name}": image}
        if name == "prepared_masks":
            files = {f"images/{split}": image, f"masks/{split}": mask}
        for directory, data in files.items():
            (source_directory / directory).mkdir(parents=True, exist_ok=True)
            (source_directory / directory / f"{index}.png").write_bytes(data)
    prepare_dataset("folder", RECORDED_DIRECTORY / name, source=str(source_directory))


def record_resumed_run(scenario, root):
    """A state from the middle of the second epoch, and the batches that follow it."""
    datamodule = scenario.create_datamodule(root)
    loader = datamodule.train_dataloader()
    list(loader)
    next(iter(loader))
    state = json.loads(json.dumps(loader.state_dict()))
    assert state["epoch"] == 1 and state["position"] > 0
    datamodule.close()
    return {"state": state, "epochs": scenario.run(root, state=state)}


def record_stored_formats(root):
    if not stored_formats.CHECKPOINT_PATH.exists():
        stored_formats.fit_model(root, max_steps=6)[0].save_checkpoint(stored_formats.CHECKPOINT_PATH)
    if not stored_formats.PUBLISHED_DIRECTORY.exists():
        write_published_shards()
    published = stored_formats.create_published_datamodule(stored_formats.PUBLISHED_DIRECTORY)
    summaries = {
        "checkpoint": summarize_epoch(stored_formats.fit_model(root)[1][6:]),
        "published": summarize_epoch(published.train_dataloader()),
    }
    for name in stored_formats.PREPARED_NAMES:
        if not (RECORDED_DIRECTORY / name).exists():
            write_prepared_dataset(name, root / name)
        summaries[name] = stored_formats.summarize_prepared_dataset(name)
    return summaries


def write_json(name, value):
    (RECORDED_DIRECTORY / name).write_text(json.dumps(value, indent=1) + "\n")


def main():
    if Path(ocldata.__file__).resolve().parents[1] == Path(__file__).resolve().parents[2]:
        sys.exit(f"ocldata was imported from this checkout, not from the release.\n\n{__doc__}")
    print(f"Recording with {ocldata.__file__}")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["OCLDATA_CACHE"] = f"{directory}/cache"
        root = write_inputs(Path(directory))
        if not MEDIA.exists():
            write_shard(MEDIA, range(4), create_media_sample)
        write_json("batches.json", {name: scenario.run(root) for name, scenario in SCENARIOS.items()})
        write_json("states.json", {name: record_resumed_run(SCENARIOS[name], root) for name in RESUMED_SCENARIO_NAMES})
        write_json("stored_formats.json", record_stored_formats(root))


if __name__ == "__main__":
    main()
