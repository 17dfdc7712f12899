"""Queues a run that exists with a new config or new code, in a way that can be taken back."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from regkit.config.differences import differences
from regkit.config.secrets import redact
from regkit.kinds.plan import Plan
from regkit.registry.snapshot import Snapshot
from regkit.runs import attempts, creation
from regkit.runs.durable import replace_file
from regkit.runs.folder import RunFolder, now, updating

_log = logging.getLogger(__name__)


def amend(
    run: RunFolder, plan: Plan, overrides: Sequence[str], code: Snapshot | None = None
) -> Callable[[], None]:
    """Returns the function that takes it back."""
    changes = list(differences(run.config, plan.config))
    old_config, old_record = run.config_file.read_bytes(), run.read_record()
    if kept := creation.replace_code(run, code) if code else None:
        _log.info(f"Continuing with today's code. The earlier code is kept in {kept.name}/.")
    if changes:
        _log.info("\n  ".join(["Changes to the config:", *map(str, changes)]))
        with updating(run) as record:
            entry = {"at": now(), "step": record.get("checkpoint") or 0}
            told = {"overrides": list(map(redact, overrides)), "diff": list(map(str, changes))}
            record.setdefault("changes", []).append(entry | told)
        replace_file(run.config_file, plan.to_yaml().encode())
    attempts.queue(run)
    with updating(run) as record:
        record["prints_to_file"] = _prints_to(run.output_file)

    def undo() -> None:
        if changes:
            replace_file(run.config_file, old_config)
        if kept:
            creation.put_code_back(run, kept)
        with updating(run) as record:
            if len(record["attempts"]) == len(old_record["attempts"]):  # nothing was started
                record |= old_record
            record |= {"changes": old_record.get("changes", []), "git": old_record.get("git")}

    return undo


def _prints_to(file: Path) -> bool:
    return file.exists() and os.path.samestat(file.stat(), os.fstat(2))
