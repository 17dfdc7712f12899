"""A run folder: where things are, and the record in run.json."""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from regkit.registry.errors import UserError
from regkit.runs import locks
from regkit.runs.durable import replace_file
from regkit.runs.metrics import from_json_values, read_rows

FORMAT = 1
LAUNCHER_LOCK = ".launcher.lock"
MAIN_RANK_LOCK = ".main-rank.lock"
_record_lock = threading.Lock()


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def write_record(folder: Path, record: dict[str, Any]) -> None:
    replace_file(folder / "run.json", json.dumps(record, indent=2).encode() + b"\n")


def _needs_process(record: dict[str, Any]) -> bool:
    status = record["status"]
    return bool(status == "running" or (status == "queued" and not record.get("submitted")))


class RunFolder:
    """Every property reads the folder afresh, and none imports or unpickles anything from it."""

    def __init__(self, dir: str | os.PathLike[str]) -> None:
        self.dir = Path(dir).expanduser().resolve()
        self.read_record()

    def __repr__(self) -> str:
        return f"Run({str(self.dir)!r})"

    def read_record(self) -> dict[str, Any]:
        path = self.dir / "run.json"
        try:
            record: dict[str, Any] = json.loads(path.read_bytes())
            newer = record["format"] > FORMAT
        except (FileNotFoundError, NotADirectoryError):
            inside = sorted(self.dir.glob("*/run.json"))
            hint = f" Did you mean {inside[-1].parent}?" if inside else ""
            raise UserError(f"{self.dir} is not a run folder: it has no run.json.{hint}") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} cannot be read: {error}") from None
        if newer:
            raise UserError(
                f"{self.dir} has format {record['format']}, and this regkit reads up to format "
                f"{FORMAT}. Upgrade regkit."
            )
        return record

    @contextmanager
    def updating(self) -> Iterator[dict[str, Any]]:
        """Yields the record to change. Any rank, thread or launcher may do so."""
        with _record_lock, locks.holding(self.dir / ".record.lock", patience=120):
            record = self.read_record()
            yield record
            write_record(self.dir, record)

    def is_live(self) -> bool | None:
        """Whether a process is working on it; None if the file system cannot tell."""
        held = [locks.is_held(self.dir / name) for name in (LAUNCHER_LOCK, MAIN_RANK_LOCK)]
        return True if any(held) else None if None in held else False

    @property
    def status(self) -> str:
        """queued, running, finished, stopped, failed; or dead, if its process is gone."""
        record = self.read_record()
        if _needs_process(record) and self.is_live() is False:
            record = self.read_record()  # it may have ended just now
            if _needs_process(record):
                return "dead"
        return str(record["status"])

    @property
    def step(self) -> int:
        """The number of completed steps."""
        return int(self.read_record()["step"])

    @property
    def summary(self) -> dict[str, Any]:
        """The last value of each metric, and what the job returned."""
        return from_json_values(self.read_record()["summary"])

    @property
    def config(self) -> dict[str, Any]:
        import yaml

        config: dict[str, Any] = yaml.load(
            self.config_file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        )
        return config

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return read_rows(self.metrics_file)

    @property
    def command(self) -> list[str]:
        """What a launcher runs once for each rank."""
        return [sys.executable, "-P", "-m", "regkit.launchers.worker", str(self.dir)]

    @property
    def config_file(self) -> Path:
        return self.dir / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.dir / "metrics.jsonl"

    @property
    def weights_file(self) -> Path:
        return self.dir / "model.safetensors"

    @property
    def checkpoints_dir(self) -> Path:
        return self.dir / "checkpoints"

    @property
    def code_dir(self) -> Path:
        return self.dir / "code"

    def log_file(self, rank: int) -> Path:
        return self.dir / "logs" / f"rank-{rank}.log"
