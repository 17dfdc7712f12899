"""A run folder: where its files are, and whether a process is working on it."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from regkit.config.secrets import filled_in
from regkit.registry.errors import UserError
from regkit.runs import locks, slurm_jobs
from regkit.runs.metrics import from_json_values, read_rows
from regkit.runs.migrations import RunRecord
from regkit.runs.notebook import html_table
from regkit.runs.run_json import RunJson, read_versioned

LAUNCHER_LOCK = ".launcher.lock"
MAIN_RANK_LOCK = ".main-rank.lock"
OUTGOING_CODE = ".code.outgoing"
"""The run's code, for as long as a swap for other code is not complete."""
OUTPUT = "logs/output.log"
_UNDER_WAY = ("queued", "running")
_ON_NODES = ("RUNNING", "COMPLETING", "SUSPENDED")


def worker_command(folder: Path) -> list[str]:
    return [sys.executable, "-P", "-m", "regkit.launchers.worker", str(folder)]


class RunFolder:
    """A run on disk. Properties read it on each access, and import or unpickle nothing from it."""

    def __init__(self, dir: str | os.PathLike[str]) -> None:
        self.dir = Path(dir).expanduser().resolve()
        self.read_record()

    def __repr__(self) -> str:
        return f"Run({str(self.dir)!r})"

    def _repr_html_(self) -> str:
        facts = {"status": self.status, "step": self.step} | self.summary
        return html_table(["run", self.dir.name], facts.items())

    def read_record(self) -> dict[str, Any]:
        """Return the contents of run.json."""
        return read_versioned(self.dir / "run.json")

    def is_active(self) -> bool:
        """Return whether the run is queued or running, so that more may be written to it."""
        return bool(is_live(self) or self.status in _UNDER_WAY or active_job(self))

    @property
    def status(self) -> str:
        """queued, running, finished, stopped, failed; or dead, if its process or job is gone."""
        record = record_of(self)
        status = self._true_status(record)
        if status == "dead" and (again := record_of(self)) != record:  # the record has just changed
            return self._true_status(again)
        return status

    def _true_status(self, record: RunRecord) -> str:
        status, job = str(record.status), record.job
        if status not in _UNDER_WAY or (is_held := is_live(self)):
            return status
        if job and (state := slurm_jobs.state(job, self.dir / "run.json")) != slurm_jobs.UNKNOWN:
            return "dead" if state is None else status if state in _ON_NODES else "queued"
        if status == "queued" and (job or record.submitted):
            return status
        waits_its_turn = status == "queued" and record.in_sweep
        if waits_its_turn and locks.is_held(self.dir.parent / LAUNCHER_LOCK) is not False:
            return status
        if is_held is None:
            return status
        return "stopped" if waits_its_turn else "dead"  # its sweep has gone, and it had not begun

    @property
    def step(self) -> int:
        """The number of completed steps."""
        return int(record_of(self).step)

    @property
    def summary(self) -> dict[str, Any]:
        """The last value of each metric, and what the job returned."""
        return from_json_values(record_of(self).summary)

    @property
    def config(self) -> dict[str, Any]:
        import yaml

        try:
            loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
            config = yaml.load(self.config_file.read_bytes(), loader)
            if not isinstance(config, dict):
                raise ValueError("it is not a mapping")
            return config
        except (OSError, yaml.YAMLError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"{self.config_file} cannot be read: {cause}") from None

    @property
    def trainer(self) -> dict[str, Any]:
        return trainer_settings(self)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return read_rows(self.metrics_file)

    @property
    def command(self) -> list[str]:
        """The command that a launcher runs once for each rank."""
        return worker_command(self.dir)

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
        outgoing = self.dir / OUTGOING_CODE
        return outgoing if outgoing.exists() else self.dir / "code"

    @property
    def output_file(self) -> Path:
        """The file that holds what the processes print, in a SLURM job or a sweep."""
        return self.dir / OUTPUT

    def log_file(self, rank: int) -> Path:
        return self.dir / "logs" / f"rank-{rank}.log"


def record_of(run: RunFolder) -> RunRecord:
    """Return the run's record in the current format, whichever release has stored it."""
    return RunJson(run.dir).read()


def run_around(path: Path) -> RunFolder | None:
    """Return the run that `path` is or is part of. Its weights are up to four levels down."""
    for folder in (each for each in (path, *path.parents[:4]) if os.path.isfile(each / "run.json")):
        with suppress(UserError):  # another program has written it
            return RunFolder(folder)
    return None


def trainer_settings(run: RunFolder) -> dict[str, Any]:
    """Return the config's `trainer`, with the values of any variables that it reads."""
    config = run.config
    if "log_every" not in (own := config["trainer"]):  # it is left to Lightning's Trainer
        own = own | {"log_every": config["job"]["trainer"].get("log_every_n_steps") or 50}
    return {name: filled_in(each) if isinstance(each, str) else each for name, each in own.items()}


def mirror_of(run: RunFolder) -> str | None:
    """Return the URL of the run's mirror, with the values of any variables that it reads."""
    url = run.config.get("mirror")
    return filled_in(url).rstrip("/") if url else None


def is_live(run: RunFolder) -> bool | None:
    """Return whether a process is working on the run, or None if the file system cannot tell."""
    held = [locks.is_held(run.dir / name) for name in (LAUNCHER_LOCK, MAIN_RANK_LOCK)]
    return True if any(held) else None if None in held else False


def active_job(run: RunFolder) -> str | None:
    """Return the id of the run's SLURM job, if that is still in the queue."""
    job = record_of(run).job
    is_known = job and slurm_jobs.state(job, run.dir / "run.json")
    return job if is_known and is_known != slurm_jobs.UNKNOWN else None
