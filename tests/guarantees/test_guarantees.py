"""Every scenario keeps its length, its global batches on two real ranks, and its position across a SIGKILL."""

from contextlib import closing

import pytest

from tests.support import guarantees

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def launch(request, tmp_path_factory, warm_python):
    """One launch, with the scenarios of the selected tests."""
    names = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    directory = tmp_path_factory.mktemp("guarantees")
    return directory, guarantees.launch_ranks(warm_python, directory, names)


def join_ranks(batches_by_rank):
    return [[sample for batch in step for sample in batch] for step in zip(*batches_by_rank, strict=True)]


@pytest.mark.parametrize("name", guarantees.find_scenarios())
def test_two_ranks_and_a_resume_match_one_uninterrupted_rank(name, launch, monkeypatch):
    directory, results = launch
    ranks = [result[name] for result in results]
    for rank in ranks:
        assert "error" not in rank, rank["error"]
    with closing(guarantees.create_datamodule(name, directory, num_workers=0)) as datamodule:
        loader, expected = guarantees.record_first_epochs(datamodule)
        second_epoch, third_epoch = (guarantees.record_epoch(loader)["batches"] for _ in range(2))
    for split, epoch in expected.items():
        assert {len(epoch["batches"]), *(rank[split]["length"] for rank in ranks)} == {epoch["length"]}
        assert join_ranks(rank[split]["batches"] for rank in ranks) == epoch["batches"]
    assert len(second_epoch) > guarantees.STEPS_BEFORE_KILL
    assert second_epoch != third_epoch

    assert ranks[0]["state"] == ranks[1]["state"]
    monkeypatch.setenv("OCLDATA_CACHE", str(directory / "cache"))  # As the killed ranks left it.
    with closing(guarantees.create_datamodule(name, directory, num_workers=1)) as datamodule:
        datamodule.load_state_dict(ranks[0]["state"])
        loader = datamodule.train_dataloader()
        remainder, next_epoch = (guarantees.record_epoch(loader)["batches"] for _ in range(2))
    assert join_ranks(rank["interrupted"] for rank in ranks) + remainder == second_epoch
    assert next_epoch == third_epoch
