"""Writes a study's table as Markdown, LaTeX and CSV."""

import csv
import io
import math
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

_IN_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_IN_LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
}
_IN_LATEX |= {each: f"\\{each}" for each in "&%$#_{}"} | {
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    "\n": " ",
}


@dataclass
class Cell:
    metric: str
    values: list[float]
    expected: int
    """How many runs it should be a mean of."""
    problems: dict[str, int]
    data: Any
    row: tuple[str, ...] = ()
    column: tuple[str, ...] = ()
    chosen: dict[str, str] = field(default_factory=dict)
    runs: list[str] = field(default_factory=list)
    is_final: bool = False
    is_best: bool = False
    is_close: bool = False
    """It is one of the two best, and those are within noise."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    @property
    def problem(self) -> str:
        return ", ".join(f"{count} {what}" for what, count in sorted(self.problems.items()))

    @property
    def setting(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.chosen.items())


@dataclass
class Table:
    name: str
    rows: list[str]
    columns: list[str]
    metrics: list[str]
    mean_over: list[str]
    cells: list[Cell] = field(default_factory=list)
    digits: int | None = None
    chosen_by: str | None = None
    best_of: str | None = None

    def grid(self) -> tuple[list[str], list[tuple[tuple[str, ...], list[Cell | None]]]]:
        """Return the header, and each row's values with its cells."""
        found = {(cell.row, (cell.column, cell.metric)): cell for cell in self.cells}
        rows, columns = (list(dict.fromkeys(each)) for each in zip(*found, strict=True))
        has_metric = len(self.metrics) > 1 or not self.columns
        titles = [" ".join([*self._named(values), *[m] * has_metric]) for values, m in columns]
        lines = [(row, [found.get((row, column)) for column in columns]) for row in rows]
        return [*self.rows, *titles], lines

    def _named(self, values: Sequence[str]) -> list[str]:
        """Return a column's labels. A bare number, boolean or null gets its key in front."""
        pairs = zip(self.columns, values, strict=True)
        is_bare = re.compile(r"[-\d.e]+|true|false|null").fullmatch
        return [
            f"{key.rpartition('.')[2]}={each}" if is_bare(each) else each for key, each in pairs
        ]

    def parts(self, cell: Cell | None) -> tuple[str, str]:
        """Return a cell's mean with its deviation, and what follows them."""
        if cell is None or not cell.values:
            return "", cell.problem if cell else ""
        digits = self.digits
        # Four significant digits for the largest mean, apart from those of runs that blew up.
        means = [
            abs(each.mean) for each in self.cells if each.values and each.metric == cell.metric
        ]
        usual = statistics.median_low([each for each in means if each] or [1])
        largest = max((each for each in means if 0 < each <= 10 * usual), default=1)
        if digits is None:
            digits = min(max(0, 3 - math.floor(math.log10(largest))), 8)
        form = ".3g" if abs(cell.mean) > 1000 * max(largest, 1) else f".{digits}f"
        spread = "" if cell.deviation is None else f" ± {cell.deviation:{form}}"
        facts = ", ".join(filter(None, [f"n={len(cell.values)}", cell.problem]))
        return f"{cell.mean:{form}}{spread}", f"{'†' * cell.is_close} ({facts})"

    def notes(self) -> list[str]:
        over = f": mean ± standard deviation over {' and '.join(self.mean_over)}" * bool(
            self.mean_over
        )
        notes = [f"{', '.join(self.metrics)}{over}."]
        if best := [cell for cell in self.cells if cell.is_best]:
            notes[0] += f" Bold is the best of its {self.best_of}, among those on the same data."
            notes[0] += " With one run, the noise is unknown." * any(
                len(c.values) < 2 for c in best
            )
        if any(cell.is_close for cell in self.cells):
            notes.append("† The two best are within noise, by Welch's t-test at 5%.")
        chosen = {(*cell.row, *cell.column): cell.setting for cell in self.cells if cell.chosen}
        how = f"Chosen by {self.chosen_by}" if self.chosen_by else "Found by the search"
        notes += [
            f"{how}{' for ' * bool(at)}{', '.join(at)}: {each}." for at, each in chosen.items()
        ]
        return notes


def _lines(table: Table, escaped: Callable[[str], str], bold: str) -> list[list[str]]:
    def text(cell: Cell | None) -> str:
        number, rest = map(escaped, table.parts(cell))
        return (bold % number if cell and cell.is_best else number) + rest

    header, rows = table.grid()
    return [
        [*map(escaped, header)],
        *([*map(escaped, at), *map(text, cells)] for at, cells in rows),
    ]


def as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*|<>\[\]&~$]|\b_|_\b", r"\\\g<0>", text).replace("\n", " ")

    header, *rows = _lines(table, escaped, "**%s**")
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    grid = "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
    return grid + "\n" + "  \n".join(map(escaped, table.notes())) + "\n"


def as_latex(table: Table) -> str:
    def escaped(text: str) -> str:
        return "".join(_IN_LATEX.get(each, each) for each in text)

    header, *rows = (" & ".join(line) + r" \\" for line in _lines(table, escaped, r"\textbf{%s}"))
    columns = "l" * len(table.rows) + "c" * (len(table.grid()[0]) - len(table.rows))
    notes = [f"% {note}".replace("\n", " ") for note in ("Needs booktabs.", *table.notes())]
    body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*notes, rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}", ""])


def as_csv(table: Table) -> str:
    """Return the table as CSV, with a line for each cell."""

    def inert(text: str) -> str:  # a spreadsheet would take it for a formula
        return f"'{text}" if re.match(r"\s*[=+@]|\s*-(?![\d.e-]*$)", text) else text

    writer = csv.writer(stream := io.StringIO(), lineterminator="\n")
    facts = "metric", "mean", "std", "n", "best", "within_noise", "chosen", "problem"
    writer.writerow(map(inert, (*table.rows, *table.columns, *facts)))
    for cell in table.cells:
        numbers = cell.mean if cell.values else None, cell.deviation, len(cell.values)
        place, texts = (*cell.row, *cell.column, cell.metric), (cell.setting, cell.problem)
        flags = int(cell.is_best), int(cell.is_close)
        writer.writerow([*map(inert, place), *numbers, *flags, *map(inert, texts)])
    return stream.getvalue()


FORMS = {".md": as_markdown, ".tex": as_latex, ".csv": as_csv}
