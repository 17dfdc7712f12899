"""The real clients, read back from what they wrote."""

import http.server
import json
import socket
import struct
import threading
from pathlib import Path

import pytest
from support import add_parts, assert_same_run, cli, column, resume, train

import regkit

pytestmark = pytest.mark.usefixtures("project")
WANDB = "loggers.wandb=true"
MEDIA = """
    @regkit.Hook.register
    class Media:
        def before_update(self, step):
            if step.number == 2:
                regkit.log("note", "<b>hello</b>")
                regkit.log("picture", torch.ones(3, 4, 5))
"""


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))


def records_in(file):
    """After a header of 7 bytes, a LevelDB log: fragments within blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    raw, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(raw):
        if 32768 - at % 32768 < 7:
            at += 32768 - at % 32768
            continue
        _, length, kind = struct.unpack_from("<IHB", raw, at)
        pending, at = pending + raw[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def mirrors(folder):
    """For each attempt, its records by type."""
    found = []
    for file in sorted(Path(folder).glob("wandb/offline-*/*.wandb")):
        found.append({})
        for record in records_in(file):
            kind = record.WhichOneof("record_type")
            found[-1].setdefault(kind, []).append(getattr(record, kind))
    return found


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_through_a_failure_a_stop_and_a_resume_on_two_ranks(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter22")
    add_parts(MEDIA)
    parts = "hooks={media:true,fault:{at:{7:raise,13:SIGTERM}}}", "profiler=torch"
    settings = (
        WANDB,
        "launcher.processes=2",
        "trainer.log_every=1",
        "+vars.token=${oc.env:MY_TOKEN}",
    )
    cli("run", "exp.yaml", *settings, *parts, "--out", "out", expect=1)
    cli("resume", "out", expect=143)
    cli("resume", "out")
    attempts, run = mirrors("out"), regkit.Run("out")
    assert [each["run"][0].run_id for each in attempts] == [run.read_record()["wandb_id"]] * 3
    endings = [(each["exit"][0].exit_code, "preempting" in each) for each in attempts]
    assert endings == [(1, False), (1, True), (0, False)]
    assert values(attempts[0]["run"][0].config.update)["model"] == run.config["model"]
    rows = [[values(row.item) for row in each["history"]] for each in attempts]
    assert (rows[0][-1]["step"], rows[1][0]["step"]) == (6, 5)
    losses = {row["step"]: row["train/loss"] for each in rows for row in each}
    assert list(losses.values()) == column(run, "train/loss")
    first = next(Path("out/wandb").glob("offline-*/files/media")).parent
    assert "&lt;b&gt;hello" in (first / rows[0][1]["note.path"]).read_text()
    assert (rows[0][1]["picture.height"], rows[0][1]["picture.width"]) == (4, 5)
    attached = [file.path for each in attempts[0]["files"] for file in each.files]
    assert any(path.startswith("profile/trace") for path in attached)
    assert not any(
        b"hunter22" in file.read_bytes() for file in Path("out").rglob("*") if file.is_file()
    )


def test_a_sweep_is_a_group():
    cli("sweep", "exp.yaml", WANDB, "seed=0,1", "--out", "out")
    started = [mirrors(f"out/{number}")[0]["run"][0] for number in "01"]
    assert [each.run_group for each in started] == ["exp/out"] * 2
    assert started[0].run_id != started[1].run_id


class Refusing(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(401)

    do_POST = do_GET


@pytest.mark.parametrize("trouble", ["cannot reach", "did not start"])
def test_without_a_server_or_its_consent_it_warns_once_and_writes_offline(trouble, monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as refusing,
    ):
        threading.Thread(target=refusing.serve_forever, daemon=True).start()
        port = refusing.server_port if trouble == "did not start" else silent.getsockname()[1]
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        output = cli("run", "exp.yaml", WANDB, "--out", "out")
        refusing.shutdown()
    assert output.count("Warning") == output.count(f"wandb {trouble}") == 1
    assert len(mirrors("out")[0]["history"]) == len(regkit.Run("out").metrics)


def test_a_tracker_that_breaks_costs_no_run():
    output = cli("run", "exp.yaml", "loggers.wandb.settings={no_such_setting:1}", "--out", "out")
    assert output.count("is dropped") == 1
    assert_same_run("out", train())


def test_tensorboard_shows_each_step_once_after_a_failure():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    add_parts(MEDIA)
    with pytest.raises(ZeroDivisionError):
        train(
            "loggers.tensorboard=true",
            "trainer.log_every=1",
            "hooks={media:true,fault:{at:{15:raise}}}",
            out="out",
        )
    run, events = resume("out"), EventAccumulator("out/tensorboard").Reload()
    assert [each.step for each in events.Scalars("train/loss")] == list(range(1, 21))
    assert [each.value for each in events.Scalars("val/loss")] == pytest.approx(
        column(run, "val/loss")
    )
    assert events.Tensors("note/text_summary")[0].tensor_proto.string_val == [b"    <b>hello</b>"]
    assert (events.Images("picture")[0].height, events.Images("picture")[0].step) == (4, 2)


def test_a_run_is_sent_to_wandb_afterwards():
    add_parts(MEDIA)
    run = train("hooks.media=true", out="out")
    cli("log", "out", "--to", "wandb", "loggers.wandb.project=later")
    (sent,) = mirrors("out")
    assert sent["run"][0].project == "later"
    items = [item for record in sent["history"] for item in record.item]
    losses = [
        float(each.value_json) for each in items if "train/loss" in (each.key, *each.nested_key)
    ]
    assert losses == column(run, "train/loss")
