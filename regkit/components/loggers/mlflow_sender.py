"""The process of the logger `mlflow`. It follows metrics.jsonl, and sends what MLflow lacks."""

import json
import os
import re
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from regkit.runs.creation import file_name
from regkit.runs.durable import replacing
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.metrics import from_json_values
from regkit.runs.records import settings_of
from regkit.runs.text import show_value
from regkit.runtime import signals

_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_ID_TAG = "regkit.id"
_SECONDS_BETWEEN, _METRICS_AT_ONCE, _LONGEST_VALUE = 2, 1000, 6000


def _key(name: str) -> str:
    """Return a name that MLflow takes, which has to be a plain relative path."""
    parts = re.sub(r"[^\w./ :-]", "_", name).split("/")
    return "/".join(re.sub(r"^\.*$|^\.\.", "_", part) for part in parts)[:250]


def _create_if_sqlite(uri: str) -> None:
    """Create a missing SQLite store atomically. MLflow's own way breaks on a kill or a race."""
    import mlflow

    file = Path(uri.removeprefix("sqlite:///"))
    if uri.startswith("sqlite:///") and "?" not in uri and not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(f".{file.name}.lock")):
            if not file.exists():
                with replacing(file) as partial:
                    mlflow.MlflowClient(f"sqlite:///{partial}").search_experiments()


class Sender:
    """Sends a run to MLflow. It is rebuilt after a failure, as that request may have arrived."""

    def __init__(self, run: RunFolder, options: dict[str, Any]) -> None:
        import mlflow

        self._run, self._entities = run, mlflow.entities
        _create_if_sqlite(uri := options["tracking_uri"] or mlflow.get_tracking_uri())
        self._client = mlflow.MlflowClient(uri)
        self._names: dict[str, str] = {}
        """The name of each metric that has been read from the run, by MLflow's key."""
        found = self._find_or_create(options)
        self._id, self._has_changed = found.info.run_id, bool(record_of(run).changes)
        self._client.update_run(self._id, "RUNNING")
        self._sent: dict[tuple[str, int], float] = {}
        for name in found.data.metrics:
            history = self._client.get_metric_history(self._id, name)
            self._sent |= {(name, m.step): m.value for m in sorted(history, key=_time_of)}
        self._artifacts: set[str] | None = None
        self._place = 0, 0
        self._send_config(found.data.params, options["tags"])

    def _find_or_create(self, options: dict[str, Any]) -> Any:
        client, name = self._client, str(record_of(self._run).name)
        title, identity = options["experiment"] or name, options["identity"]
        known = client.get_experiment_by_name(title)
        experiment = known.experiment_id if known else client.create_experiment(title)
        for found in client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{identity}'"):
            return found
        shown = "/".join(self._run.dir.parts[-2:])
        return client.create_run(experiment, tags={_ID_TAG: identity}, run_name=shown)

    def _send_config(self, params: dict[str, str], tags: dict[str, str]) -> None:
        """Send the config. MLflow never changes a parameter, so a resume's new value is a tag."""
        settings = settings_of(self._run).items()
        now = {_key(key): show_value(each)[:_LONGEST_VALUE] for key, each in settings}
        new = [self._entities.Param(key, each) for key, each in now.items() if key not in params]
        changed = {
            f"changed.{k}"[:250]: each for k, each in now.items() if params.get(k, each) != each
        }
        tagged = [self._entities.RunTag(*each) for each in (changed | tags).items()]
        self._client.log_batch(self._id, params=new, tags=tagged)

    def _new_rows(self) -> Iterator[dict[str, Any]]:
        with suppress(FileNotFoundError), self._run.metrics_file.open("rb") as file:
            inode = os.fstat(file.fileno()).st_ino  # a resume replaces the file
            file.seek(self._place[1] if inode == self._place[0] else 0)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._place = inode, file.tell()
                with suppress(ValueError):
                    yield from_json_values(json.loads(line))

    def send_rows(self) -> None:
        batch: list[Any] = []
        for row in self._new_rows():
            batch += self._metrics_of(row.pop("step"), row)
            if len(batch) >= _METRICS_AT_ONCE:
                self._client.log_batch(self._id, batch)
                batch = []
        if batch:
            self._client.log_batch(self._id, batch)

    def _metrics_of(self, step: int, values: dict[str, Any]) -> Iterator[Any]:
        for name, value in values.items():
            if not isinstance(value, int | float):
                self._send_artifact(name, step, value)
                continue
            # MLflow deletes nothing. A step is sent again only if a changed run altered its value.
            own = _key(name)
            if self._names.setdefault(own, name) != name:  # a@1 and a#1 have the same key
                self._names[own := f"{own[:240]}_{zlib.crc32(os.fsencode(name)):x}"] = name
            had = self._sent.get(key := (own, step))
            if had is None or (self._has_changed and 0 < abs(had - value) < float("inf")):
                self._sent[key] = value
                yield self._entities.Metric(key[0], float(value), int(time.time() * 1000), step)

    def _send_artifact(self, name: str, step: int, value: Any) -> None:
        if self._artifacts is None:
            self._artifacts = {e.path for e in self._client.list_artifacts(self._id, "media")}
        image = isinstance(value, dict) and self._run.dir / "media" / Path(value["image"]).name
        path = f"media/{image.name if image else f'{file_name(name)}-{step:08d}.txt'}"
        if path not in self._artifacts or self._has_changed:
            if not image:
                self._client.log_text(self._id, str(value), path)
            elif image.is_file():
                self._client.log_artifact(self._id, str(image), "media")

    def finish(self, status: str) -> None:
        """Add the summary's numbers that no row has, such as those that the job returned."""
        logged = set(self._names.values())
        summary = self._run.summary.items()
        rest = {n: v for n, v in summary if n not in logged and isinstance(v, int | float)}
        if rest and status == "finished":
            self._client.log_batch(self._id, list(self._metrics_of(self._run.step, rest)))
        self._client.set_terminated(self._id, _STATUS[status])


def _time_of(metric: Any) -> int:
    return int(metric.timestamp)


def main(run: RunFolder) -> int:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # no config asks for telemetry
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # the loop below tries again
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    problems, sys.stdout = sys.stdout, sys.stderr
    options, statuses, has_ended = json.loads(sys.stdin.readline()), [], threading.Event()

    def wait_for_end() -> None:
        statuses.append(json.loads(sys.stdin.readline() or '"failed"'))
        has_ended.set()

    threading.Thread(target=wait_for_end, daemon=True).start()
    sender, last_tries = None, 2  # another run may be creating the same experiment
    while True:
        is_last = has_ended.is_set()
        try:
            sender = sender or Sender(run, options)
            sender.send_rows()
            if is_last:
                sender.finish(statuses[0])
                return 0
        except Exception as error:
            sender, cause = None, str(error).strip().partition("\n")[0][:300]
            print(cause or type(error).__name__, file=problems, flush=True)
            if is_last and not (last_tries := last_tries - 1):
                return 1
        has_ended.wait(_SECONDS_BETWEEN)


if __name__ == "__main__":
    signals.ignore_from_now_on()
    signals.die_with_parent(int(sys.argv[2]))
    os.nice(5)
    sys.exit(main(RunFolder(sys.argv[1])))
