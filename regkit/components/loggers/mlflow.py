"""Mirrors a run to MLflow."""

import json
import logging
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from regkit import UserError, require
from regkit.runs.run_json import RunJson
from regkit.runs.text import show_path

# A stopped job has still to be requeued, and SLURM kills it 30 seconds after a SIGTERM.
_SECONDS_AT_END = {"stopped": 10, "failed": 30, "finished": 600}


@dataclass
class MLflow:
    """One MLflow run for each run, with each step once through every resume.

    `tracking_uri` is by default MLflow's own, from `MLFLOW_TRACKING_URI`, and `experiment` the
    run's name. A process beside the run sends the rows of metrics.jsonl, so a server that is down
    holds up no step, and gets them all once it is back.
    """

    tracking_uri: str | None = None
    experiment: str | None = None
    tags: dict[str, str] = field(default_factory=dict)

    optional = True

    def __post_init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._problem = "its process has ended"

    @staticmethod
    def check_arguments() -> None:
        require("mlflow", extra="mlflow", purpose="The logger 'mlflow'")

    def open(self, run: Any) -> None:
        if not run.config["loggers"].get("jsonl"):
            raise UserError("It sends the rows of metrics.jsonl. Set loggers.jsonl=true.")
        self._folder, identity = run.dir, RunJson(run.dir).set_wandb_id(secrets.token_hex(6))
        # MLflow's retries draw from Python's global RNG, so they cannot share a process with a run.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__name__}_sender", str(run.dir), str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
        )
        self._send(asdict(self) | {"identity": identity})
        self._listener = threading.Thread(target=self._listen, name="regkit-mlflow", daemon=True)
        self._listener.start()

    def _send(self, message: object) -> None:
        assert self._process and self._process.stdin
        with suppress(BrokenPipeError):
            print(json.dumps(message), file=self._process.stdin, flush=True)

    def _listen(self) -> None:
        assert self._process and self._process.stdout
        for number, line in enumerate(self._process.stdout):
            self._problem = line.strip().rstrip(".")
            if not number and not self._process.stdin.closed:  # type: ignore[union-attr]
                message = f"MLflow is behind, and is tried again: {self._problem}."
                logging.getLogger(__name__).warning(message)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        pass

    def close(self, status: str) -> None:
        if not (process := self._process):
            return
        self._send(status)
        with suppress(BrokenPipeError):
            process.stdin.close()  # type: ignore[union-attr]
        try:
            process.wait(_SECONDS_AT_END[status])
        except subprocess.TimeoutExpired:
            self._problem = "it has not answered in time"
        finally:
            process.kill()
        if process.wait():
            self._listener.join(1)
            raise UserError(
                f"MLflow lacks some of the run: {self._problem}. To send it later: "
                f"regkit log {show_path(self._folder)} --to mlflow"
            )
