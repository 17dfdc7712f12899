"""The logger `mlflow` on a real local store, and `regkit log`."""

import math
import os
import signal
import socket
from pathlib import Path

import pytest
from support import add_parts, assert_same_run, cli, spawn, train, wait_for

import regkit

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
ODD = "hooks.odd=true"


@pytest.fixture
def store(project):
    add_parts("""
        @regkit.Hook.register
        class Odd:
            def before_update(self, step):
                regkit.log("top@5", float("nan") if step.number == 5 else time.time())
                if step.number == 2:
                    regkit.log("note", "hello")
                    regkit.log("picture", torch.ones(3, 4, 5))
    """)
    return f"sqlite:///{project}/store.db"


def runs_in(store):
    import mlflow

    client = mlflow.MlflowClient(store)
    experiment = client.get_experiment_by_name("exp")
    return client, client.search_runs([experiment.experiment_id]) if experiment else []


def history(client, found, name):
    return sorted((m.step, m.value) for m in client.get_metric_history(found.info.run_id, name))


def rows(run, name):
    return [(row["step"], row[name]) for row in regkit.Run(run).metrics if name in row]


def test_one_run_has_each_step_once_through_a_kill(store):
    client, _ = runs_in(store)
    keys = f"loggers.mlflow.tracking_uri='{store}'", ODD, "hooks.fault={at:{12:wait}}"
    process = spawn("run", "exp.yaml", *keys, "trainer.keep_best=null", "--out", "out")
    # Steps 9 and 10 follow the checkpoint, so the resume logs them again.
    wait_for(lambda: any(10 in dict(history(client, e, "lr")) for e in runs_in(store)[1]))
    os.kill(process.pid, signal.SIGKILL)
    assert "Resuming from step 8" in cli("resume", "out")
    (found,) = runs_in(store)[1]
    assert found.info.status == "FINISHED"
    for name in ("train/loss", "val/accuracy", "lr"):
        assert history(client, found, name) == rows("out", name)
    timed = history(client, found, "top_5")
    assert [step for step, _ in timed] == [step for step, _ in rows("out", "top@5")]
    assert math.isnan(dict(timed)[5])
    assert found.data.metrics["parameters/total"] == 83
    assert (found.data.params["optimizer.lr"], found.data.params["model"]) == ("0.01", "tiny-net")
    artifacts = [each.path for each in client.list_artifacts(found.info.run_id, "media")]
    assert artifacts == ["media/note-00000002.txt", "media/picture-00000002.png"]


def test_a_server_that_is_down_changes_nothing_and_gets_a_sweep_later(store):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"loggers.mlflow.tracking_uri='http://127.0.0.1:{closed.getsockname()[1]}'"
        assert "regkit log runs/a --to mlflow" in cli("run", "exp.yaml", down, "--out", "runs/a")
        assert "lacks some" in cli("log", "runs/a", "--to", "mlflow", expect=2)
    assert_same_run("runs/a", train(out="unbroken"))
    cli("sweep", "exp.yaml", "seed=1,2", "--out", "runs/grid")
    for folder in ("runs", "runs/a"):
        cli("log", folder, "--to", "mlflow", f"loggers.mlflow.tracking_uri='{store}'")
    client, found = runs_in(store)
    sent = {each.data.params["seed"]: history(client, each, "train/loss") for each in found}
    folders = enumerate(["a", "grid/0", "grid/1"])
    assert len(found) == 3
    assert sent == {str(seed): rows(f"runs/{name}", "train/loss") for seed, name in folders}


def test_tensorboard_gets_afterwards_what_it_would_have_got(store):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(ODD, "loggers.tensorboard=true", out="live")
    before = train(ODD, out="later").metrics_file.read_bytes()
    assert "later: 10 rows" in cli("log", "later", "--to", "tensorboard")
    live, later = (EventAccumulator(f"{name}/tensorboard").Reload() for name in ("live", "later"))
    assert live.Tags() == later.Tags()
    for read in (
        lambda events: [(each.step, each.value) for each in events.Scalars("train/loss")],
        lambda events: events.Images("picture")[0].encoded_image_string,
    ):
        assert read(live) == read(later)
    assert "has them already" in cli("log", "later", "--to", "jsonl", expect=2)
    assert "Did you mean 'mlflow'" in cli("log", "later", "--to", "mlflw", expect=2)
    assert Path("later/metrics.jsonl").read_bytes() == before


def test_points_share_a_new_store_and_an_extension_sends_its_new_result(store):
    add_parts("""
        @regkit.Job.register
        def counting(loop):
            for step in loop.steps({}):
                regkit.log("a@1", 1.0)
                regkit.log("a#1", 2.0)
            return {"score": loop.total_steps}
    """)
    Path("exp.yaml").write_text("plugins: [parts.py]\njob: counting\ntrainer: {steps: 10}\n")
    logger = f"loggers.mlflow.tracking_uri='{store}'"
    cli("sweep", "exp.yaml", logger, "seed=0,1", "--jobs", "2", "--out", "grid")
    cli("resume", "grid/1", "trainer.steps=20")
    found = {each.data.params["seed"]: each.data.metrics for each in runs_in(store)[1]}
    assert {seed: each["score"] for seed, each in found.items()} == {"0": 10, "1": 20}
    assert sorted(value for name, value in found["0"].items() if name.startswith("a_1")) == [1, 2]
