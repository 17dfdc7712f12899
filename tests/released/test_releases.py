"""What each release has stored opens, and resumes to that release's own unbroken result.

store.py wrote the archives. Never write one again: migrate in code. Another CPU rounds
differently, and so may today's code, hence the tolerances.
"""

import json
import os
import sys
import tarfile
from pathlib import Path

import pytest
import store
import torch
from safetensors.torch import load_file
from support import call, cli, write

import regkit
from regkit.weights.packing import read_parts


def commands_in(archive):
    with tarfile.open(archive) as stored:
        return json.load(stored.extractfile("./commands.json"))


ARCHIVES = sorted(store.HERE.glob("*.tar.xz"))
COMMANDS = {archive.name.partition(".")[0]: commands_in(archive) for archive in ARCHIVES}
TOLERANCES = {"fp16": 0.02, "hf-bf16": 0.03}


def stored(*names):
    cases = [(release, name) for release, each in COMMANDS.items() for name in each]
    return pytest.mark.parametrize(
        ("release", "name"), [case for case in cases if case[1].startswith(names or "")]
    )


@pytest.fixture(autouse=True)
def _project(release, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with tarfile.open(store.HERE / f"{release}.tar.xz") as archive:
        archive.extractall(filter="data")
    store.replace_in_records(Path(), {store.PROJECT: Path.cwd(), store.PYTHON: sys.executable})


def runs_in(folder):
    return [regkit.Run(file.parent) for file in sorted(Path(folder).rglob("run.json"))]


def assert_ends_as_unbroken(release, name):
    tolerance = TOLERANCES.get(name, 2e-4)
    pairs = list(zip(runs_in(f"{name}/stopped"), runs_in(f"{name}/unbroken"), strict=True))
    assert {run.status for run, _ in pairs} == {"finished"}
    if name == "search":  # the trials after a stop are drawn anew
        del pairs[1:]
    if name != "sbatch-queued":  # starting over would give the same result
        run = pairs[name == "sweep"][0]
        assert run.read_record()["attempts"][-1]["from_step"] == 7
    for run, expected in pairs:
        rows = expected.metrics
        if (release, name) == ("1eac4b6", "lora"):  # its last evaluation had the adapters twice
            rows[-1]["val/loss"] = run.metrics[-1]["val/loss"]
        # Before BatchNorm a bias has no gradient but rounding, which differs between CPUs and
        # which Adam turns into whole steps.
        config = expected.config
        drifts = (config["model"] or {}).get("norm") and config["optimizer"]["_name_"] == "adamw"
        noisy = ("body.0.bias", "body.1.running_mean") if drifts else ()
        for row, theirs in zip(run.metrics, rows, strict=True):
            within = 10 * tolerance if drifts else tolerance
            assert row == pytest.approx(theirs, abs=within, rel=within, nan_ok=True)
        for file in (expected.weights_file, *expected.dir.glob("*/*.safetensors")):
            ours = load_file(run.dir / file.relative_to(expected.dir))
            close = {"atol": tolerance, "rtol": 0, "check_dtype": name != "hf-bf16"}
            theirs = load_file(file)
            for key in noisy & theirs.keys():
                torch.testing.assert_close(ours.pop(key), theirs.pop(key), atol=1e-2, rtol=0)
            torch.testing.assert_close(ours, theirs, **close)


def resume_on_the_trainer(release, name):
    """That release drew the batches itself, so only what the checkpoint has can be the same."""
    run, unbroken = regkit.Run(f"{name}/stopped"), regkit.Run(f"{name}/unbroken")
    saved, rows = read_parts(folder := run.checkpoints_dir / "step-00000007"), run.metrics
    weights = load_file(folder / "model.safetensors")
    write(
        "first.py",
        """
        import lightning, torch

        class First(lightning.Callback):
            def on_train_batch_start(self, trainer, module, batch, batch_idx):
                if trainer.global_step == 7:
                    state = trainer.optimizers[0].state_dict()["state"]
                    place = trainer.current_epoch, batch_idx
                    torch.save([module.state_dict(), state, place], "first.pt")
        """,
    )
    cli("resume", run.dir, "--current-code", "job.trainer.callbacks=[{_target_:first.First}]")
    found, moments, place = torch.load("first.pt")
    torch.testing.assert_close(dict(found), weights, rtol=0, atol=0)
    torch.testing.assert_close(moments, saved["optimizer"]["state"], rtol=0, atol=0)
    assert place == (1, 2) and run.metrics[: len(rows)] == rows
    assert (run.status, run.step) == ("finished", 14)
    for metric in ("lr", "val/loss"):
        ours, theirs = (
            {e["step"]: e.get(metric, 0) for e in each.metrics} for each in (run, unbroken)
        )
        assert ours == pytest.approx(theirs, rel=0 if metric == "lr" else 0.2)


@stored()
def test_a_stopped_run_resumes_and_a_finished_one_opens(release, name):
    if name.startswith("sbatch"):
        variables = store.with_stand_in_slurm(Path("bin").resolve())
        variables["SLURM_RESTART_COUNT"] = str(int(name == "sbatch-requeued"))
        call(["bash", f"{name}/stopped/job.sbatch"], env=os.environ | variables)
    elif name != "lightning":
        cli("resume", f"{name}/stopped")
    (resume_on_the_trainer if name == "lightning" else assert_ends_as_unbroken)(release, name)
    for run in runs_in(f"{name}/unbroken"):
        if run.config["model"]:
            loaded, exported = run.load_model().state_dict(), load_file(run.weights_file)
            assert all(loaded[key].equal(each) for key, each in exported.items())


@stored("plain", "table", "sweep", "search", "fork")
def test_the_first_command_continues_it(release, name):
    cli(*COMMANDS[release][name], "--out", f"{name}/stopped")
    assert_ends_as_unbroken(release, name)
    if name != "search":  # whose new trials are new runs
        assert not any(run.config["trainer"]["deterministic"] for run in runs_in(f"{name}/stopped"))


@stored("plain", "table")
def test_a_stored_config_repeats_its_run(release, name):
    expected = regkit.Run(f"{name}/unbroken")
    run = regkit.run(expected.config_file, [f"data.may_overlap={name == 'plain'}"])
    assert run.summary == pytest.approx(expected.summary, abs=2e-4)


@stored("lora", "table")
def test_a_finished_run_can_be_extended_and_keeps_its_export(release, name):
    run = regkit.Run(f"{name}/unbroken")
    before = run.weights_file.read_bytes()
    cli("resume", run.dir, "trainer.steps=16")
    assert (run.dir / "exports/step-00000014/model.safetensors").read_bytes() == before
    assert (run.status, run.step) == ("finished", 16)
