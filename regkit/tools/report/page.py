"""Reads the runs and sweeps that some paths name, and writes them into one HTML page."""

import base64
import hashlib
import html
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from regkit.registry.errors import UserError
from regkit.runs.durable import replace_file, writing
from regkit.runs.records import differing, run_folders
from regkit.runs.sweeps import RECORD, SweepFolder, is_sweep
from regkit.tools.report import entry
from regkit.tools.report.entry import Entry


@dataclass
class Contents:
    title: str
    runs: list[Entry]
    keys: list[str] = field(default_factory=list)
    """The config keys that differ."""
    sweeps: list[dict[str, Any]] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    """What concerns no single run."""


def gather(paths: Sequence[Path]) -> Contents:
    # Not resolved, so that a link keeps the name that the user knows it by.
    roots = [Path(os.path.abspath(path.expanduser())) for path in paths]
    folders = list(run_folders(roots))
    above = [f.parent for f in folders if any(f.parent.is_relative_to(root) for root in roots)]
    base = Path(os.path.commonpath([root.parent for root in roots]))

    def label(folder: Path) -> str:
        return str(folder.relative_to(base))

    sweeps, damage = [], []
    for folder in filter(is_sweep, dict.fromkeys([*roots, *above])):
        try:
            sweeps.append(_Sweep(folder))
        except (UserError, LookupError, TypeError, AttributeError) as error:
            damage.append(
                f"{label(folder / RECORD)} is damaged, so its charts are missing: {error}"
            )
    unique = {each.resolve(): each for each in folders}
    for sweep in sweeps:  # with the points that have no run.json
        unique |= {each.resolve(): each for each in sweep.folders}
    if not unique:
        named = ", ".join(map(str, paths))
        raise UserError(f"There is no run in {named}. Name a run, a sweep or a folder of runs.")
    entries = {real: entry.read(each, label(each), len(unique)) for real, each in unique.items()}
    title = ", ".join(map(label, roots[:3])) + f" and {len(roots) - 3} more" * (len(roots) > 3)
    contents = Contents(title, list(entries.values()), damage=damage)
    contents.keys = differing([run.config for run in contents.runs])
    for sweep in sweeps:
        contents.sweeps.append({"label": label(sweep.dir)} | sweep.describe(entries))
    for run in contents.runs:
        run.config = {k: entry.as_text(run.config[k]) for k in contents.keys if k in run.config}
    return contents


class _Sweep:
    """Unlike `SweepFolder.points`, it leaves the points' own files, damaged or not, to `entry`."""

    def __init__(self, folder: Path) -> None:
        record = SweepFolder(folder).record
        self.dir, self.is_search = folder, bool(record["trials"])
        self.goal = {"metric": str(record["metric"]), "lower": record["mode"] == "min"}
        self.axes = [
            {"key": axis["key"].lstrip("+"), "is_log": bool(axis["is_log"])}
            for axis in record["axes"]
        ]
        points = record["points"]
        self.values = [[text.partition("=")[2] for text in point["overrides"]] for point in points]
        self.verdicts = [point.get("verdict") for point in points]
        self.folders = [folder / str(number) for number in range(len(points))]

    def describe(self, entries: dict[Path, Entry]) -> dict[str, Any]:
        """It also gives each point the status that only the sweep knows."""
        points = []
        for folder, values, verdict in zip(self.folders, self.values, self.verdicts, strict=True):
            run = entries[folder.resolve()]
            if self.is_search and not (folder / "run.json").exists():
                run.status, run.damage = "unstarted", []  # a trial makes its own folder
            run.status = str(verdict or run.status)
            points.append({"run": run.label, "values": values})
        return self.goal | {"axes": self.axes, "points": points}


_SCRIPTS = ("data", "elements", "plots", "table", "curves", "sweeps", "panels", "start")


def check_target(out: Path) -> None:
    if out.is_dir():
        raise UserError(f"{out} is a folder. Name a file: --out {out / 'report.html'}")
    with writing(out):
        if out.exists() and not (out.is_file() and _is_page_or_empty(out)):
            raise UserError(f"{out} exists and is not an HTML file. Choose another --out.")


def _is_page_or_empty(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix in (".html", ".htm") or file.read(14).lower() in (b"", b"<!doctype html")


def write(contents: Contents, out: Path) -> None:
    page, target = render(contents).encode(errors="replace"), out.resolve()
    with writing(out):
        target.parent.mkdir(parents=True, exist_ok=True)
    replace_file(target, page)


def render(contents: Contents) -> str:
    plotly = _plotly()
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    data = json.dumps(contents, default=vars, separators=(",", ":"), allow_nan=False)
    return Template(_asset("page.html")).substitute(
        title=html.escape(contents.title),
        hashes=f"{_csp_hash(plotly)} {_csp_hash(script)}",
        style=_asset("page.css"),
        data=data.replace("<", "\\u003c"),  # so that no text can end its element
        plotly=plotly,
        script=script,
    )


def _asset(name: str) -> str:
    return (files("regkit.tools.report") / "assets" / name).read_text(encoding="utf-8")


def _plotly() -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise UserError("A report needs plotly. Install it: pip install plotly") from None
    return str(get_plotlyjs()).replace("</script", "<\\/script")


def _csp_hash(script: str) -> str:
    """The page's policy lets only these scripts run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
