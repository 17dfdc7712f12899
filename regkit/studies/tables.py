"""Computes a study's tables: a cell is a mean over seeds, of a setting chosen on validation."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from regkit.kinds.goal import lower_is_better
from regkit.registry.errors import UserError
from regkit.runs.durable import replace_file, writing
from regkit.runs.exclusive import sole_writer
from regkit.runs.metrics import BEST
from regkit.runs.studies import TABLES, Point, StudyFolder, data_of, settings
from regkit.runs.text import show_value
from regkit.studies import typesetting
from regkit.studies.spec import SPLIT, split_of
from regkit.studies.typesetting import Cell, Table

_NAMED = "diverged", "failed", "refused", "changed"


def _cells(study: StudyFolder, name: str) -> dict[Any, list[list[Point]]]:
    """Return the settings that compete for each place, by its row's and its column's values."""
    spec = study.record["tables"][name]
    stage, places = study.stages[spec["stage"]], dict[Any, list[Point]]()
    for point in stage.candidates:
        place = (
            tuple(show_value(point.values[key]) for key in spec[p]) for p in ("rows", "columns")
        )
        places.setdefault(tuple(place), []).append(point)
    return {place: settings(points, _mean_over(study, name)) for place, points in places.items()}


def _mean_over(study: StudyFolder, name: str) -> list[str]:
    spec = study.record["tables"][name]
    over = study.stages[spec["stage"]].mean_over if spec["mean_over"] is None else spec["mean_over"]
    return [key for key in over if key not in (*spec["rows"], *spec["columns"])]


def check(study: StudyFolder, name: str) -> None:
    """Refuse a table that would choose between datasets, or cannot tell which value is best."""
    spec = study.record["tables"][name]
    for metric in (*spec["metric"], *filter(None, [spec["choose_by"]])):
        _is_lower(metric, study, name)
    for rivals in _cells(study, name).values():
        if other := next((each for each in rivals if data_of(each) != data_of(rivals[0])), None):
            key = next(k for k, value in other[0].values.items() if rivals[0][0].values[k] != value)
            raise UserError(
                f"{key} changes the held-out data, so no value of it can be chosen as the best. "
                "Add it to rows, columns or mean_over. If the scores can be compared all the same, "
                "give the stage comparable: true."
            )


def _quantity(metric: str) -> str:
    """Return the name without its split, which is the same for `val/loss` and `test/loss`."""
    return SPLIT.sub("", metric.removeprefix(BEST).lower(), count=1).strip("/_")


def _is_lower(metric: str, study: StudyFolder, name: str) -> bool:
    """Return whether a lower value of `metric` is better in this table.

    `mode` applies to the table's one quantity or, among several, to those whose name does not say.
    """
    spec, quantity = study.record["tables"][name], _quantity(metric)
    stage, mode = study.stages[spec["stage"]], spec["mode"]
    if mode == "auto" or {quantity} != set(map(_quantity, spec["metric"])):
        if quantity == _quantity(stage.metric):
            return stage.lower_is_better
        for part in reversed(quantity.split("/")):  # as in Lightning's acc/dataloader_idx_0
            with suppress(ValueError):
                return lower_is_better(part, "auto")
    try:
        return lower_is_better(metric, mode)
    except ValueError as error:
        raise UserError(str(error).replace("the mode", "`mode`")) from None


def compute(study: StudyFolder, name: str) -> Table:
    spec, places = study.record["tables"][name], _cells(study, name)
    table = Table(name, spec["rows"], spec["columns"], spec["metric"], _mean_over(study, name))
    table.digits, by = spec["digits"], _chosen_by(study, name)
    for (row, column), rivals in places.items():
        chosen = study.best_finished(rivals, *by) if rivals[1:] else study.winners(rivals[0])
        for metric in spec["metric"]:
            cell = _cell(study, rivals, chosen, metric, by[0], name)
            cell.row, cell.column = row, column
            table.cells.append(cell)
    if any(len(rivals) > 1 for rivals in places.values()):
        table.chosen_by = by[0]
    for metric in spec["metric"]:
        _mark_best(table, metric, _is_lower(metric, study, name))
    return table


def _chosen_by(study: StudyFolder, name: str) -> tuple[str, bool]:
    """Return `choose_by`, or the table's metric on the validation data, or else the stage's."""
    spec = study.record["tables"][name]
    stage, shown = study.stages[spec["stage"]], spec["metric"][0]
    if spec["choose_by"]:
        return spec["choose_by"], _is_lower(spec["choose_by"], study, name)
    twin = shown.replace("test", "val", 1) if split_of(shown) == "test" else shown
    runs = (run for run in map(study.run_of, stage.candidates) if run and run.status == "finished")
    run = next(runs, None) if split_of(twin) == "val" else None
    if run and twin.removeprefix("best:") in run.summary:
        return twin, _is_lower(shown, study, name)
    return stage.metric, stage.lower_is_better


def _cell(
    study: StudyFolder,
    rivals: list[list[Point]],
    chosen: list[Point] | None,
    metric: str,
    by: str,
    name: str,
) -> Cell:
    lower, stage = _is_lower(metric, study, name), study.stages[rivals[0][0].stage]
    results = {str(point): study.result(point, metric, lower) for point in chosen or ()}
    problems = Counter[str]()
    for point in (point for setting in rivals for point in setting):
        status = study.status_of(point)
        if status == "finished" and results.get(str(point), 0) is None:
            problems[_why_no_value(study, point, metric)] += 1
        elif status == "finished" and not chosen and study.result(point, by, True) is None:
            problems[_why_no_value(study, point, by)] += 1
        elif status not in ("finished", "unused"):
            # Runs that are still to come are all alike, so the text follows from the results alone.
            problems[status if status in _NAMED else "missing"] += 1
    # Points that ask for the same run share it, as a baseline does for each parent that it ignores.
    distinct = {run.dir if (run := study.run_of(p)) else str(p): p for p in chosen or rivals[0]}
    values = [each for p in distinct.values() if (each := results.get(str(p))) is not None]
    cell = Cell(metric, values, len(distinct), dict(problems), data_of(rivals[0]))
    cell.runs = [str(point) for point in chosen or () if study.run_of(point)]
    # A setting that has diverged has lost, but one that has not run might have won.
    cell.is_final = len(values) == cell.expected and problems.keys() <= {"diverged"}
    for key, value in chosen[0].values.items() if chosen else ():
        if key != "finalist" and any(each[0].values[key] != value for each in rivals):
            cell.chosen[key] = show_value(value)
    for axis in stage.search["axes"] if chosen and stage.search else ():
        runs = filter(None, map(study.run_of, chosen or ()))  # each seed may have its own search
        found = dict.fromkeys(_setting(run.config, axis["key"]) for run in runs)
        cell.chosen |= {axis["key"]: ",".join(found)} if found else {}
    return cell


def _setting(config: Any, key: str) -> str:
    for name in key.lstrip("+").split("."):
        config = config[int(name)] if isinstance(config, list) else config.get(name, {})
    return show_value(config.get("_name_", "?") if isinstance(config, dict) else config)


def _why_no_value(study: StudyFolder, point: Point, metric: str) -> str:
    run = study.run_of(point)
    return (
        "diverged" if run and metric.removeprefix("best:") in run.summary else f"without {metric}"
    )


def _mark_best(table: Table, metric: str, lower: bool) -> None:
    """Flag the best cell of each column or, if no two there share their data, of each row."""
    cells = [cell for cell in table.cells if cell.metric == metric]
    for side in ("column", "row"):
        groups: dict[Any, list[Cell]] = {}
        for cell in cells:
            groups.setdefault((getattr(cell, side), cell.data), []).append(cell)
        if rivals := [each for each in groups.values() if len(each) > 1]:
            table.best_of = side
            break
    for group in rivals:
        ranked = sorted((each for each in group if each.is_final), key=lambda each: each.mean)
        ranked = ranked if lower else ranked[::-1]
        for cell in ranked:
            cell.is_best = cell.mean == ranked[0].mean
        if len(ranked) > 1 and _are_within_noise(ranked[0].values, ranked[1].values):
            ranked[0].is_close = ranked[1].is_close = True


def _are_within_noise(one: Sequence[float], other: Sequence[float]) -> bool:
    """Return whether Welch's t-test at 5% fails to tell two means apart. It needs two runs each."""
    if min(len(one), len(other)) < 2:
        return False
    parts = [(statistics.variance(each) / len(each), len(each) - 1) for each in (one, other)]
    variance, gap = sum(v for v, _ in parts), abs(statistics.fmean(one) - statistics.fmean(other))
    if not variance:
        return not gap
    freedom = variance**2 / sum(v**2 / n for v, n in parts)
    # Student's density is a power of the cosine in the angle atan(t / sqrt(freedom)).
    angle = math.atan(gap / math.sqrt(variance * freedom))
    height = statistics.fmean(
        math.cos(angle * n / 2000) ** (freedom - 1) for n in range(1, 2000, 2)
    )
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)
    return 2 * scale * angle * height <= 0.95


def files_of(study: StudyFolder, name: str) -> list[Path]:
    return [study.dir / TABLES / f"{name}{suffix}" for suffix in typesetting.FORMS]


def write(study: StudyFolder) -> None:
    """Update the table files. Each element of a SLURM array calls this as it ends."""
    if not study.record["tables"]:
        return
    with sole_writer(study.dir / TABLES):
        with writing(study.dir / TABLES):
            (study.dir / TABLES).mkdir(exist_ok=True)
        for name in study.record["tables"]:
            table = compute(study, name)
            for file in files_of(study, name):
                text = typesetting.FORMS[file.suffix](table).encode()
                if not (file.exists() and file.read_bytes() == text):  # or make would run again
                    replace_file(file, text)
