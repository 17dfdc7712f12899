"""`--mean-over`: groups the runs that differ only in some keys, and ranks the groups."""

import itertools
import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runs.members import CODE, Member
from regkit.runs.records import differing
from regkit.runs.text import show_number

FORKED_AT = "parent.step"
# These say how a run is executed and recorded, not what it computes.
_NO_SETTING = (
    *("name", "launcher", "loggers", "debug", "profiler", "trainer.workers", "trainer.max_time"),
    *("trainer.log_every", "trainer.checkpoint_every", "trainer.keep_last", "trainer.keep_every"),
    *("trainer.checkpoint_format", "trainer.activation_checkpointing", "mirror"),
)
_MOST_NAMED = 3
Settings = dict[str, Any]


class Mean(NamedTuple):
    mean: float | None
    std: float | None
    """The sample standard deviation, which one value does not have."""
    n: int

    def __str__(self) -> str:
        return " +- ".join(show_number(v) for v in (self.mean, self.std) if v is not None) or "-"


@dataclass(eq=False)
class Group:
    settings: Settings
    members: list[Member] = field(default_factory=list)
    shown: dict[str, str] = field(default_factory=dict)
    """The settings that tell it from the other groups, as text."""
    repeats: int = 0
    """How many members have the same values of the averaged keys as another."""
    filtered_out: int = 0

    @property
    def name(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.shown.items())

    def mean(self, metric: str) -> Mean:
        values = [value for each in self.members if (value := each.value(metric)) is not None]
        std = statistics.stdev(values) if len(values) > 1 else None
        return Mean(statistics.mean(values) if values else None, std, len(values))

    def is_complete(self, metric: str | None) -> bool:
        return not any(member.problem(metric) for member in self.members)

    def notes(self, metric: str | None, label: Callable[[Member], str]) -> list[str]:
        """Describe the group's problems, such as `2 failed (out/3, out/5)`."""
        problems = defaultdict(list)
        for member in self.members:
            if problem := member.problem(metric):
                problems[problem].append(label(member))
        notes = [
            f"{len(names)} {problem} ({', '.join(names[:_MOST_NAMED])}"
            f"{', ...' * (len(names) > _MOST_NAMED)})"
            for problem, names in problems.items()
        ]
        counts = {"repeated": self.repeats, "filtered out": self.filtered_out}
        return notes + [f"{count} {what}" for what, count in counts.items() if count]


class Grouping:
    """Runs grouped by setting. `keep` filters afterwards, so each group counts the runs it lost."""

    def __init__(
        self,
        members: Sequence[Member],
        over: Sequence[str],
        keep: Callable[[Member], bool] = lambda member: True,
    ) -> None:
        self.over = list(over)
        swept = {key for member in members for key in member.swept}
        settings = {each: _settings(each, over, swept) for each in members if each.config}
        before = {member: dict(each) for member, each in settings.items()}
        alike: dict[frozenset[str], dict[Member, Settings]] = defaultdict(dict)
        for member, own in settings.items():  # so that other experiments' runs are ignored
            alike[frozenset(member.config)][member] = own
        for some, key in itertools.product(alike.values(), over):
            _restore_interpolations(some, key)
        _join_siblings(members, settings, over)
        groups: dict[Any, Group] = {}
        for member in members:
            own = settings.get(member, {})
            identity = repr(sorted(own.items())) if member.config or member.sweep else member
            group = groups.setdefault(identity, Group(own))
            if keep(member):
                group.members.append(member)
            else:
                group.filtered_out += 1
        self.groups = [group for group in groups.values() if group.members]
        rewritten = (
            key
            for member, old in before.items()
            for key, value in old.items()
            if keep(member) and repr(settings[member][key]) != repr(value)
        )
        self.followers = list(dict.fromkeys(rewritten))
        """The other keys that differ within a group, because they interpolate one of `over`."""
        self.keys = self._naming_keys()
        for group in self.groups:
            group.shown = {k: text for k in self.keys if (text := _shown(group, k)) is not None}
            draws = [_draw(member, over) for member in group.members if member.config]
            group.repeats = len(draws) - len(set(draws))

    def _naming_keys(self) -> list[str]:
        """Return the swept keys that differ, then other differing keys that they do not imply."""
        members = [member for group in self.groups for member in group.members]
        swept = dict.fromkeys(k for each in members for k in each.swept if not _in(k, self.over))
        keys = [key for key in swept if len({_shown(g, key) for g in self.groups}) > 1]
        is_one_sweep = len({each.sweep for each in members}) == 1 and members[0].sweep

        def names(keys: list[str]) -> int:
            return len({tuple(_shown(group, key) for key in keys) for group in self.groups})

        others = [k for k in differing([g.settings for g in self.groups]) if k not in keys]
        for key in sorted(others, key=lambda key: (key == CODE, key.count("."))):
            is_implied = is_one_sweep or _in(key, keys) or key == CODE
            if not is_implied or names([*keys, key]) > names(keys):
                keys.append(key)
        return keys

    @property
    def caption(self) -> str:
        also = f" (and so over {', '.join(self.followers)})" if self.followers else ""
        return f"Mean +- standard deviation over {', '.join(self.over)}{also}"


def check_keys(over: Iterable[str], members: Sequence[Member]) -> None:
    known = dict.fromkeys(key for each in members for key in (*each.swept, *each.config))
    for key in over if known else ():
        if key != CODE and not any(_in(each, [key]) for each in known):
            raise UserError(f"--mean-over: no run has the key '{key}'. {suggest(key, known)}")


def usual_metric(names: Iterable[str]) -> str | None:
    """Return the loss that a sweep without --metric ranks by, if it is among `names`."""
    losses = [name for name in names if re.fullmatch("val/(.+/)?loss|train/loss", name)]
    return min(losses, key=lambda name: (name == "train/loss", name != "val/loss"), default=None)


def best_first(groups: Iterable[Group], metric: str, lower: bool) -> list[Group]:
    """Sort groups by their mean. Incomplete ones come last, since the surviving runs bias it."""

    def place(group: Group) -> tuple[bool, bool, float]:
        mean = group.mean(metric).mean
        return not group.is_complete(metric), mean is None, (mean or 0) * (1 if lower else -1)

    return sorted(groups, key=place)


def verdict(groups: Sequence[Group], metric: str, lower: bool) -> list[str]:
    """Return sentences that name the best setting, with any caveats."""

    def result(group: Group) -> str:
        mean, runs = group.mean(metric), len(group.members)
        count = f"{mean.n} of {runs}" if mean.n < runs else runs
        return f"{metric} {mean} over {count} run{'s' * (runs > 1)}"

    ranked = [g for g in best_first(groups, metric, lower) if g.mean(metric).n]
    if not ranked:
        return []
    best = ranked[0]
    if len(groups) == 1:
        problems = Counter(filter(None, (each.problem(metric) for each in best.members)))
        caveat = "".join(f"; {count} {problem}" for problem, count in problems.items())
        return [f"Result: {result(best)}{caveat}."]
    if any(member.is_of_study for group in groups for member in group.members):
        return ["A study may mix stages and datasets, so only its tables name a best setting."]
    if not best.is_complete(metric):
        return ["No setting is best, because none has a valid result from all of its runs."]
    lines = [f"Best: {best.name}, with {result(best)}."]
    if len(best.members) < (most := max(len(group.members) for group in ranked)):
        lines.append(f"It has fewer runs than another setting, which has {most}.")
    top = (min if lower else max)(ranked, key=lambda group: group.mean(metric).mean or 0)
    if top is not best:
        lines.append(f"{top.name} has {result(top)}, but not all of its runs ended well.")
    return lines


def hints(keys: Sequence[str], over: Sequence[str]) -> list[str]:
    """Point out the keys that tell settings apart, and that the user may mean to average over."""
    flag, lines = f"--mean-over {','.join([*over, ''])}", []
    # Left as a setting, the easiest fold would be named as the best.
    if fold := next((key for key in keys if re.search(r"(^|[._])fold$", key)), None):
        lines.append(
            f"Each {fold} counts as a setting here. To average over the folds: {flag}{fold}"
        )
    if CODE in keys:
        lines.append(f"Runs whose code differs are not averaged. If it does the same: {flag}{CODE}")
    return lines


def _in(key: str, outer: Iterable[str]) -> bool:
    return any(key == each or key.startswith(f"{each}.") for each in outer)


def _settings(member: Member, over: Sequence[str], swept: set[str]) -> Settings:
    """Return the config values that define a run's setting.

    An execution key such as `launcher.processes` counts only if it is swept, since the user then
    wants to compare its values.
    """
    settings = {
        key: value
        for key, value in member.config.items()
        if not _in(key, over) and (not _in(key, _NO_SETTING) or _in(key, swept))
    }
    settings |= {} if CODE in over else {CODE: member.code}
    return settings if member.forked_at is None else settings | {FORKED_AT: member.forked_at}


def _draw(member: Member, over: Sequence[str]) -> str:
    return repr([pair for pair in (member.config | member.swept).items() if _in(pair[0], over)])


def _shown(group: Group, key: str) -> str | None:
    typed = next((each.swept[key] for each in group.members if key in each.swept), None)
    if typed is not None and not any(_in(key, each.changed) for each in group.members):
        return typed
    return _text(group.settings[key]) if key in group.settings else None


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, default=str, ensure_ascii=False, separators=(",", ":"))


def _restore_interpolations(settings: dict[Member, Settings], source: str) -> None:
    """Put `${source}` back where every run's resolved config.yaml has that key's value.

    A variable exists to be interpolated. Any other key needs a namesake, such as `data.train.seed`
    for `seed`, so that two runs with seeds 1 and 2 and depths 1 and 2 stay apart.
    """
    having = {m: own for m, own in settings.items() if source in m.config}
    word = "" if source.startswith("vars.") else source.rpartition(".")[2]
    for key in differing(list(having.values())):
        if word not in key.rpartition(".")[2]:
            continue
        users = [member for member, own in having.items() if key in own]
        options = [_templates(having[m][key], m.config[source], source) for m in users]
        if not all(options):
            continue
        # In `v1/fold1`, the template that the other folds share tells which 1 is the fold.
        votes = Counter(each for templates in options for each in templates)
        chosen = [max(templates, key=votes.__getitem__) for templates in options]
        if len(set(chosen)) < len({repr(having[member][key]) for member in users}):
            for member, template in zip(users, chosen, strict=True):
                having[member][key] = template


def _templates(value: Any, inserted: Any, source: str) -> list[str]:
    """Return the templates that could have given `value` by interpolating `inserted`."""
    text, part, reference = _text(value), _text(inserted), f"${{{source}}}"
    if text == part:
        return [reference]
    if not (part and isinstance(value, str | list)):
        return []
    pattern = re.compile(rf"(?<!\d){re.escape(part)}(?!\d)")
    single = [text[: at.start()] + reference + text[at.end() :] for at in pattern.finditer(text)]
    return [*single, pattern.sub(lambda _: reference, text)] if single[1:] else single


def _join_siblings(
    members: Sequence[Member], settings: dict[Member, Settings], over: Sequence[str]
) -> None:
    """Merge points with the same other swept values into one setting, unless a resume changed one.

    That covers what a resolver computes from a seed, and a point whose config is unreadable.
    """
    families = defaultdict(list)
    for member in members:
        if member.sweep:
            others = tuple(pair for pair in member.swept.items() if not _in(pair[0], over))
            families[member.sweep, others].append(member)
    for (_, others), family in families.items():
        known = [settings[member] for member in family if member.config]
        changed = {key for member in family for key in member.changed}
        for key in differing(known):
            if not _in(key, changed):
                values = " | ".join(sorted({_text(each.get(key)) for each in known}))
                for each in known:
                    each[key] = values
        for member in family:
            settings.setdefault(member, known[0] if known else dict(others))
