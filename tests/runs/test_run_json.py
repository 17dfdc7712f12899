"""run.json has one owner, and what any release has stored reads in today's shape."""

import json
import tarfile
from pathlib import Path

import pytest
from support import ROOT

import regkit
from regkit.runs.run_json import RunJson


@pytest.fixture
def run_json(tmp_path):
    RunJson(tmp_path).create("a", {})
    return RunJson(tmp_path)


def stored(run_json):
    return json.loads(run_json.file.read_bytes())


def released_records(archive):
    with tarfile.open(archive) as files:
        return [files.extractfile(each).read() for each in files if each.name.endswith("/run.json")]


@pytest.mark.parametrize(
    "archive", sorted(ROOT.glob("tests/released/*.tar.xz")), ids=Path.name.fget
)
def test_a_released_record_reads_whole_and_a_change_keeps_the_rest(archive, run_json):
    records = released_records(archive)
    assert len(records) > 10
    for content in records:
        run_json.file.write_bytes(content)
        before, record = json.loads(content), run_json.read()
        assert {name: getattr(record, name) for name in before} == before
        assert run_json.file.read_bytes() == content
        run_json.set_timing([{"name": "load"}])
        after = stored(run_json)
        assert after.pop("timing") == [{"name": "load"}]
        assert after.items() <= before.items()
        assert not any(before[name] for name in before.keys() - after.keys())


def test_a_key_of_a_later_release_survives_a_change(run_json):
    run_json.file.write_text(json.dumps(stored(run_json) | {"later": [1]}))
    run_json.set_progress(3, {})
    assert (stored(run_json)["step"], stored(run_json)["later"]) == (3, [1])


def test_documented_keys_are_stored_even_without_a_value(run_json):
    run_json.begin_attempt({"hardware": {}, "versions": {}})
    nothing = {name: {} for name in ("from_data", "targets", "generation", "hardware", "versions")}
    run_json.set_plan(total_steps=4, epoch_length=None, context=None, started_from=None, **nothing)
    run_json.set_checkpoint(2, None)
    expected = {"git": None, "epoch_length": None, "from_data": {}, "best": None, "checkpoint": 2}
    assert expected.items() <= stored(run_json).items()


def test_a_new_submission_forgets_the_last_job(run_json):
    run_json.set_submitted("12", is_slurm=True)
    run_json.requeue("13")
    assert stored(run_json)["job"] == "12"
    run_json.queue()
    assert not {"job", "submitted", "requeued"} & stored(run_json).keys()


def test_a_record_that_lacks_a_key_is_refused_by_name(run_json):
    run_json.file.write_text('{"format": 1, "name": "a"}')
    with pytest.raises(regkit.UserError, match=r"run\.json cannot be read: it lacks 'status'"):
        run_json.read()
