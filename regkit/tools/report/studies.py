"""Reads what a study adds to its runs: its tables, its swept values and which trials it pruned."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from regkit.registry.errors import UserError
from regkit.runs.members import Member
from regkit.runs.studies import RECORD, StudyFolder, is_study
from regkit.studies import tables
from regkit.studies.typesetting import Cell, Table
from regkit.tools.report.entry import as_text

_DAMAGE = (UserError, OSError, LookupError, TypeError, AttributeError, ValueError)


def read_studies(
    roots: Sequence[Path],
    members: Mapping[Path, Member],
    label: Callable[[Path], str],
    damage: list[str],
) -> list[dict[str, Any]]:
    """Update the members, which are keyed by real path, and return the tables of whole studies."""
    found, above = [], (member.folder.parent.parent for member in members.values())
    for folder in filter(is_study, dict.fromkeys([*roots, *above])):
        is_whole = any(folder.is_relative_to(root) for root in roots)
        try:
            study = StudyFolder(folder)
            labels = {name: label(each.folder) for name, each in _update(study, members).items()}
            for name in study.record["tables"] if is_whole else ():
                found.append({"study": label(folder)} | _shown(tables.compute(study, name), labels))
        except _DAMAGE as error:
            if is_whole:
                damage.append(
                    f"{label(folder / RECORD)} or one of its runs is damaged, "
                    f"so tables are missing: {error}"
                )
    return found


def _update(study: StudyFolder, members: Mapping[Path, Member]) -> dict[str, Member]:
    """Treat each stage as a sweep, and return the study's members by STAGE/NAME."""
    own = {}
    for point in study.points():
        if member := members.get(study.link_of(point).resolve()):
            search = study.stages[point.stage].search or {"axes": []}
            drawn = (axis["key"].lstrip("+") for axis in search["axes"])
            values = point.values | {k: member.config[k] for k in drawn if k in member.config}
            member.swept = {key: as_text(value) for key, value in values.items()}
            member.sweep = study.dir / point.stage
            own[str(point)] = member
    paused = [member for member in own.values() if member.status == "paused"]
    if paused and not study.is_active():  # until then, a trial may yet be promoted
        for member in paused:
            member.status = "pruned"
    return own


def _shown(table: Table, labels: Mapping[str, str]) -> dict[str, Any]:
    def shown(cell: Cell | None) -> dict[str, Any]:
        number, rest = table.parts(cell)
        runs = [labels[name] for name in cell.runs if name in labels] if cell else []
        is_best = bool(cell and cell.is_best)
        return {"number": number, "rest": rest, "is_best": is_best, "runs": runs}

    header, rows = table.grid()
    lines = [{"values": values, "cells": list(map(shown, cells))} for values, cells in rows]
    return {
        "name": table.name,
        "metrics": table.metrics,
        "header": header,
        "rows": lines,
        "notes": table.notes(),
    }
