"""The real client, against a stand-in for the server on loopback."""

import gzip
import http.server
import json
import os
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest
from support import add_parts, assert_gone, call, cli, column, in_terminal, spawn, wait_for, write

import regkit

pytestmark = pytest.mark.usefixtures("project")
WANDB = "loggers.wandb=true"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        raw = gzip.decompress(raw) if self.headers.get("Content-Encoding") == "gzip" else raw
        answer = {}
        if self.path.endswith("/file_stream"):
            self.server.is_up.wait()
            self.server.streamed.append(json.loads(raw))
        elif self.path == "/graphql":
            answer = {"data": self.server.answer(json.loads(raw))}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.streamed, self.upserts, self.is_up = [], [], threading.Event()
        self.is_up.set()

    def answer(self, request):
        variables = request.get("variables") or {}
        if "upsertBucket" in request["query"]:
            self.upserts.append(variables)
            first = self.upserts[0]
            project = {"name": first["project"], "entity": {"name": "me"}}
            bucket = {"id": "1", "name": first["name"], "project": project}
            return {"upsertBucket": {"bucket": bucket}}
        if "createRunFiles" in request["query"]:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        if "RunResumeStatus" in request["query"] and self.upserts:
            bucket = {
                "name": self.upserts[0]["name"],
                "historyLineCount": len(self.rows),
                "historyTail": json.dumps([json.dumps(row) for row in self.rows[-1:]]),
                "wandbConfig": '{"t": 1}',
            }
            counts = {"eventsLineCount": 0, "logLineCount": 0, "eventsTail": "[]"}
            return {"model": {"bucket": bucket | counts | {"config": "{}", "summaryMetrics": "{}"}}}
        return {}

    @property
    def rows(self):
        parts = [each.get("files", {}).get("wandb-history.jsonl") for each in self.streamed]
        return [json.loads(line) for part in parts if part for line in part["content"]]


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    with Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        write("WANDB_CONFIG_DIR/settings", f"[default]\napi_key = {'0' * 40}\n")
        yield server
        server.is_up.set()
        server.shutdown()


def test_one_run_with_every_row_through_a_sigterm_to_all_processes_and_a_slow_server(server):
    add_parts("import regkit.components.loggers.wandb as logger\nlogger._STOP_SECONDS = 1")
    settings = "name='a:b#c'", "trainer.workers=1", "hooks.fault.at={7:wait,13:SIGTERM}"
    process = spawn("run", "exp.yaml", WANDB, *settings, "--out", "out")
    wait_for(lambda: Path("out/fault-7").exists() or process.poll() is not None)
    parent = psutil.Process(process.pid)
    family = [parent, *parent.children(recursive=True)]
    service = [each for each in family if each.name() == "wandb-core"]
    assert service, process.output
    for each in family:
        each.send_signal(signal.SIGTERM)
    assert_gone(service)
    Path("out/go").touch()
    output = process.finish(143)
    assert "Warning" not in output
    assert "Traceback" not in output

    server.is_up.clear()
    process, run = spawn("resume", "out"), regkit.Run("out")
    wait_for(lambda: (run.step, run.status) == (13, "stopped"))
    assert process.poll() is None
    server.is_up.set()
    process.finish(143)

    cli("resume", "out")
    assert {each.get("name") for each in server.upserts} - {None} == {run.read_record()["wandb_id"]}
    assert server.upserts[0]["project"] == "a-b-c"
    assert [row["train/loss"] for row in server.rows] == column(run, "train/loss")
    assert [row["_step"] for row in server.rows] == list(range(len(server.rows)))
    assert [each["exitcode"] for each in server.streamed if each.get("complete")][-3:] == [1, 1, 0]
    assert sum(bool(each.get("preempting")) for each in server.streamed) == 2


def test_without_a_login_it_asks_nothing_at_a_terminal():
    Path("WANDB_CONFIG_DIR/settings").unlink()
    shown = in_terminal("run", "exp.yaml", WANDB, "--out", "out").finish()
    assert shown.count("wandb login") == 1
    assert list(Path("out/wandb").glob("offline-*/*.wandb"))


def test_offline_attempts_are_synced_into_one_history(server):
    offline = "loggers.wandb.mode=offline", "hooks.fault.at={8:SIGTERM}"
    cli("run", "exp.yaml", *offline, "--out", "out", expect=143)
    cli("resume", "out")
    assert not server.upserts
    for attempt in sorted(Path("out/wandb").glob("offline-*")):
        call([sys.executable, "-m", "wandb", "sync", attempt])
    parts = [each.get("files", {}).get("wandb-history.jsonl") for each in server.streamed]
    lines = {  # as the server does, which overwrites from the offset on
        number: json.loads(line)
        for part in filter(None, parts)
        for number, line in enumerate(part["content"], part["offset"])
    }
    losses = [lines[number]["train/loss"] for number in sorted(lines)]
    assert losses == column(regkit.Run("out"), "train/loss")
