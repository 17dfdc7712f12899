"""Run folders written by hand, and the reports made of them."""

import itertools
import json
import re
from pathlib import Path

import yaml

from regkit.runs.metrics import format_row, to_json_values
from regkit.tools.report import page
from regkit.tools.report.contents import gather

MARKUP = '</script><script>window.ran=1</script><!--<img src=x onerror="ran=1"> \'$x &lt; <b>%{y}'
PIXEL = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010802000000907753de"
    "0000000c49444154789c63f8cfc0000003010100c9fe92ef0000000049454e44ae426082"
)


def make_run(folder, rows=(), config=None, **record):
    """`rows` are those of steps 1, 2 and so on."""
    folder = Path(folder)
    (folder / "media").mkdir(parents=True)
    (folder / "media/dot.png").write_bytes(PIXEL)
    (folder / "config.yaml").write_text(yaml.safe_dump(config or {"seed": 0}))
    lines = (format_row(step, row) for step, row in enumerate(rows, start=1))
    (folder / "metrics.jsonl").write_bytes(b"".join(lines))
    summary = {n: v for row in rows for n, v in row.items() if isinstance(v, int | float)}
    usual = {"format": 1, "status": "finished", "step": len(rows), "attempts": []}
    usual |= {"name": "experiment", "created": "2026-01-01T00:00:00+00:00"}
    record = usual | {"summary": to_json_values(summary)} | record
    (folder / "run.json").write_text(json.dumps(record))
    return folder


def make_sweep(folder, key, values, **record):
    Path(folder).mkdir(exist_ok=True)
    points = [{"overrides": [f"{key}={value}"]} for value in values]
    usual = {"format": 1, "metric": "val/loss", "mode": "min", "trials": None, "points": points}
    axes = [{"key": key, "is_log": False}]
    Path(folder, "sweep.json").write_text(json.dumps(usual | {"axes": axes} | record))


def make_grid(folder, axes, run, **record):
    """`run` gives a point's arguments for `make_run`, or None for a point without a folder."""
    points = list(itertools.product(*axes.values()))
    Path(folder).mkdir(parents=True)
    for number, values in enumerate(points):
        if (arguments := run(*values)) is not None:
            make_run(f"{folder}/{number}", **arguments)
    record["axes"] = [{"key": key, "is_log": False} for key in axes]
    record["points"] = [
        {"overrides": [f"{key}={value}" for key, value in zip(axes, values, strict=True)]}
        for values in points
    ]
    make_sweep(folder, "", [], **record)


def make_study(folder, points, results, name="main", **table):
    """One stage, `all`. A result is an accuracy, `paused`, or None for a point without a run."""
    Path(folder, "all").mkdir(parents=True)
    stage = {"name": "all", "kind": "train", "options": {}, "after": None, "mean_over": ["seed"]}
    stage["points"] = []
    for number, (values, result) in enumerate(zip(points, results, strict=True)):
        stage["points"].append({"stage": "all", "name": str(number), "values": values, "set": {}})
        if result is None:
            continue
        paused = {"status": "stopped", "attempts": [{"ended": {"how": "paused"}}]}
        facts = paused if result == "paused" else {"rows": [{"test/accuracy": result}]}
        config = {key: value for key, value in values.items() if key != "case"}
        make_run(
            f"{folder}/all/.versions/{number}", config=config | {"a": len(str(values))}, **facts
        )
        Path(folder, "all", str(number)).symlink_to(f".versions/{number}")
    usual = {"stage": "all", "rows": [], "columns": [], "metric": ["test/accuracy"], "mode": "auto"}
    usual |= {"choose_by": None, "mean_over": None, "digits": None}
    record = {"format": 1, "launch": 1, "jobs": [], "stages": [stage]}
    Path(folder, "study.json").write_text(json.dumps(record | {"tables": {name: usual | table}}))


def write_report(*paths, **options):
    page.write(gather([Path(path) for path in paths], **options), Path("report.html"))
    return Path("report.html").resolve()


def data_of(file):
    text = Path(file).read_text(encoding="utf-8")
    return json.loads(re.search('<script id="data"[^>]*>(.*?)</script>', text)[1])


def runs_of(*paths):
    return {run["label"]: run for run in data_of(write_report(*paths))["runs"]}
