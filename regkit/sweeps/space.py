"""What a sweep's overrides span, and the config of each point."""

import itertools
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import chdir
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from regkit.config.compose import compose_and_load, group_options, with_values
from regkit.config.overrides import parse_override, parse_overrides, quoted
from regkit.config.problems import ConfigError, Problem
from regkit.config.project import MULTIRUN
from regkit.config.tree import Tree
from regkit.kinds.plan import load_plugins
from regkit.registry.errors import UserError, limit_from
from regkit.sweeps.hydra_sweeper import Sweeper, read_sweeper

LIMIT_VARIABLE = "REGKIT_MAX_SWEEP_POINTS"


@dataclass
class Axis:
    key: str
    """As it was typed, with any +."""
    values: list[str] = field(default_factory=list)
    """In Hydra's grammar. For an interval, its two ends."""
    kind: str = "choice"
    """choice, range, or an interval: float or int."""
    is_log: bool = False
    is_numeric: bool = False
    """A numeric axis picks no YAML group, so it can be set after composing."""

    @property
    def is_interval(self) -> bool:
        return self.kind in ("float", "int")


@dataclass
class Space:
    fixed: list[str]
    axes: list[Axis]
    sweeper: Sweeper = field(default_factory=Sweeper)

    @classmethod
    def of(cls, experiment: str, overrides: Sequence[str]) -> "Space":
        space = cls([text for text in overrides if not _is_swept(text)], [])
        try:
            tree = compose_with_plugins(
                experiment, space.fixed
            )  # which also loads the plugins' options
        except ConfigError:
            if len(space.fixed) == len(overrides):
                raise  # otherwise the check of the points reports it, if it remains
        else:
            space.sweeper = read_sweeper(tree)
            if tree.problems and len(space.fixed) == len(overrides) and not space.sweeper.overrides:
                raise ConfigError(tree.problems)
        keys = [text.partition("=")[0].lstrip("+") for text in overrides]
        theirs = [t for t in space.sweeper.overrides if t.partition("=")[0].lstrip("+") not in keys]
        space.fixed += [text for text in theirs if not _is_swept(text)]
        is_closed = space.sweeper.sampler is not None
        swept = filter(_is_swept, [*theirs, *overrides])
        space.axes = [axis_of(experiment, text, is_closed) for text in swept]
        for axis in space.axes:
            if keys.count(axis.key.lstrip("+")) > 1:
                raise UserError(f"{axis.key} is given twice, and one of them is swept. Keep one.")
        if not space.axes:
            raise UserError(
                "Nothing is swept. Give several values, such as seed=0,1 or seed=range(3)."
            )
        return space

    def grid(self) -> list[list[str]]:
        """Return each point's overrides. The last key changes fastest, as in Hydra."""
        refuse_over_limit(math.prod(len(axis.values) for axis in self.axes))
        return list(self._product([axis.values for axis in self.axes]))

    def extremes(self) -> list[list[str]]:
        """Return the points to check before a search.

        They are all combinations of names, with one number at a time at each choice or end.
        """
        named = [axis.values[:1] if axis.is_numeric else axis.values for axis in self.axes]
        numbers = [
            (position, f"{axis.key}={value}")
            for position, axis in enumerate(self.axes)
            if axis.is_numeric
            for value in (axis.values[1:] if axis.kind == "choice" else axis.values[-1:])
        ]
        refuse_over_limit(math.prod(map(len, named)) * (1 + len(numbers)))
        points = list(self._product(named))
        return points + [[*p[:at], text, *p[at + 1 :]] for p in points for at, text in numbers]

    def _product(self, values: list[list[str]]) -> Iterator[list[str]]:
        for chosen in itertools.product(*values):
            yield [f"{axis.key}={value}" for axis, value in zip(self.axes, chosen, strict=True)]

    def split(self, point: list[str]) -> tuple[tuple[str, ...], list[str]]:
        """Split a point's overrides into those that need composing and the numeric ones."""
        pairs = list(zip(self.axes, point, strict=True))
        named = tuple(text for axis, text in pairs if not axis.is_numeric)
        return named, [text for axis, text in pairs if axis.is_numeric]


class Composer:
    """Composes once for each combination of names."""

    def __init__(self, experiment: str, space: Space) -> None:
        self.experiment, self.space = experiment, space
        self.trees: dict[tuple[str, ...], Tree] = {}

    def tree(self, point: list[str]) -> Tree:
        named, numbers = self.space.split(point)
        if named not in self.trees:
            self.trees[named] = compose_with_plugins(self.experiment, [*self.space.fixed, *named])
            if read_sweeper(self.trees[named]) != self.space.sweeper:
                raise UserError(
                    f"{shlex.join(named)} changes hydra.sweeper or optimized_metric, which hold "
                    "for all points. Start a sweep for each value."
                )
        return with_values(self.trees[named], numbers)


def compose_with_plugins(experiment: str, overrides: Sequence[str]) -> Tree:
    """Compose an experiment, and load its plugins from a copy so that the tree stays as written."""
    with chdir(Path.cwd()):  # a plugin may call os.chdir
        tree, _ = compose_and_load(
            experiment, overrides, lambda t: load_plugins(with_values(t, ()))
        )
    tree.problems[:] = [each for each in tree.problems if each.key != MULTIRUN]
    return tree


def _is_swept(text: str) -> bool:
    try:
        override = parse_override(text)
    except HydraException:
        problems: list[Problem] = []
        parse_overrides([text], problems)
        raise ConfigError(problems) from None
    if not override.is_sweep_override():
        _refuse_unclear_commas(override, text)
    return override.is_sweep_override()


def _refuse_unclear_commas(override: Override, text: str) -> None:
    """Refuse a value with commas that Hydra cannot parse, as it would count as one string."""
    key, _, value = text.partition("=")
    if override.input_line != text and "," in value:
        each = (quoted(f"={part}")[1:] for part in value.split(","))
        raise UserError(
            f"{text} may be one value or several.\n"
            f"For several, write: {shlex.quote(f'{key}=' + ','.join(each))}\n"
            f"For one, write: {shlex.quote(quoted(text))}"
        )


def axis_of(experiment: str | None, text: str, is_closed: bool = False) -> Axis:
    """Parse a swept override. With `is_closed`, a range includes its end.

    That is how hydra-optuna-sweeper reads a range.
    """
    axis, override = Axis(text.partition("=")[0]), parse_override(text)
    sweep: Any = override._value  # noqa: SLF001
    options = group_options(experiment, override.key_or_group) if experiment else []
    if override.is_interval_sweep():
        is_whole = re.search(r"\bint\(", text) is not None
        axis.kind, axis.is_log = "int" if is_whole else "float", "log" in sweep.tags
        axis.values = [repr((int if is_whole else float)(e)) for e in (sweep.start, sweep.end)]
        if not (0 if axis.is_log else -math.inf) < sweep.start <= sweep.end < math.inf:
            raise UserError(f"{text}: the lower end comes first, and on a log scale is above 0.")
    elif override.value_type and override.value_type.name == "GLOB_CHOICE_SWEEP":
        axis.values = sweep.filter(options)
    else:
        ends = []
        if override.is_range_sweep():
            if not sweep.step:
                raise UserError(f"{text}: a range's step cannot be 0.")
            try:
                start, stop, step = (
                    Fraction(str(n)) for n in (sweep.start, sweep.stop, sweep.step)
                )
            except ValueError:
                raise UserError(f"{text}: a range takes finite numbers.") from None
            refuse_over_limit(math.ceil((stop - start) / step))
            axis.kind = "range"
            if is_closed and not sweep.shuffle and (stop - start) % step == 0:
                ends = [str(sweep.stop)]
        axis.values = [*override.sweep_string_iterator(), *ends]
    if not axis.values:
        raise UserError(f"{text} has no values, so the sweep would have no points.")
    numbers = (re.fullmatch(r"-?[\d.]+(e[-+]?\d+)?", value) for value in axis.values)
    axis.is_numeric = all(numbers) and not options
    return axis


def refuse_over_limit(points: int) -> None:
    limit = limit_from(LIMIT_VARIABLE, 10_000)
    if points > limit:
        raise UserError(
            f"The sweep has {points:,} points, over the limit of {limit:,}. "
            f"Set {LIMIT_VARIABLE} to raise it, or search an interval(...) with --trials."
        )
