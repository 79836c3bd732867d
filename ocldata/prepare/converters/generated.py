"""Generated scenes in the format of CLEVR with masks."""

from ocldata.errors import ConfigError
from ocldata.prepare.job import Job
from ocldata.prepare.scenes import generate_scene, list_scene_items

DEFAULT_COUNT = 10_000


def convert_dataset(job: Job) -> None:
    if job.inputs.source is not None:
        raise ConfigError("Scenes are generated, so they take no --source.")
    assert job.limit is not None
    quotas = job.compute_quotas({"train": 8 * job.limit, "val": job.limit, "test": job.limit})
    job.write_samples(list_scene_items(quotas), lambda item: generate_scene(*item), holds_gil=True)
