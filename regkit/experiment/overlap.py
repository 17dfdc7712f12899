"""Refuses held-out data that the weights are trained on, by this run or by an earlier one."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy

from regkit.engine.data.fetching import declares
from regkit.experiment import sample_sets
from regkit.experiment.builder import PartBuilder
from regkit.experiment.moved_splits import lineage
from regkit.experiment.sample_sets import SampleSet, Stretches
from regkit.kinds.cross_checks import IF_OVERLAP_IS_MEANT
from regkit.kinds.plan import Plan
from regkit.kinds.sources import sources_of
from regkit.registry.errors import UserError
from regkit.runs.checkpoints import saved_steps
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.forks import fork_of
from regkit.runs.text import show_path

_LEAST_SHARE = 0.01
"""Published datasets have a few duplicates across their splits, which do not change a score."""
_BY_CHANCE, _BY_CHANCE_IF_ALL, _SUSPICIOUS = 1e-5, 1e-2, 0.3
_SHARE_OF_RUN = 0.005
_AMENDMENT = re.compile(r"data\.(val|test)(: |\S*=|\S*: (?!null))|data\.may_overlap: True")
"""Matches a change of held-out data at a resume, but not a default that an older config lacked."""


def refuse_overlap(run: RunFolder, plan: Plan, builder: PartBuilder) -> None:
    """Compare the held-out data with all training data, and record the run's own for later runs."""
    steps, fork = saved_steps(run.checkpoints_dir), fork_of(run)
    is_new = steps[-1:] == ([fork.step] if fork else [])
    is_amended = any(map(_AMENDMENT.match, _changes(run, since=max(steps, default=0))))
    must_record = is_new or not sample_sets.is_saved(run)
    if record_of(run).is_replay or (plan.data["may_overlap"] and not must_record):
        return
    ancestors = lineage([run])[1:] if is_new or is_amended else []
    message, trained = find_overlap(plan, builder, ancestors, must_record)
    if message and (is_amended or not _began_unchecked(run, is_new)):
        raise UserError(f"{message}\n{IF_OVERLAP_IS_MEANT}")
    if message:
        logging.getLogger(__name__).warning(f"{message}\nThis older run goes on as it began.")
    elif trained and must_record:
        sample_sets.save(run, trained)


def find_overlap(
    plan: Plan, builder: PartBuilder, ancestors: Sequence[RunFolder], must_record: bool = False
) -> tuple[str | None, SampleSet | None]:
    """Describe the first overlap, if there is one, and return data.train's samples too."""
    datasets = {n: each for n, each in builder.datasets() if not declares(each, "hides_samples")}
    held_out = [] if plan.data["may_overlap"] else [name for name in datasets if name != "train"]
    recorded = (each for each in ancestors if held_out and each.step and sample_sets.is_saved(each))
    earlier = {show_path(each.dir): sample_sets.load(each) for each in recorded}
    # data.train stands in for the record of a scored run that has none.
    is_scored = any(e.is_scored and sample_sets.is_saved(e.run) for e in sources_of(plan.parts))
    trains = "train" in datasets and not is_scored
    sets = {name: sample_sets.traced(datasets[name]) for name in ["train"] * trains + held_out}

    def pairs(sets: dict[str, SampleSet]) -> Iterator[tuple[str, str | None, SampleSet]]:
        trained: dict[str | None, SampleSet] = {None: sets["train"]} if trains else {}
        trained.update(earlier.items())
        return ((name, by, each) for name in held_out for by, each in trained.items())

    def is_undecided(sets: dict[str, SampleSet]) -> bool:
        matches = [_match(trained, sets[name]) for name, _, trained in pairs(sets)]
        is_suspicious = any(each.chance < _SUSPICIOUS and each.is_large for each in matches)
        return is_suspicious and not any(each.is_overlap for each in matches)

    def first_overlap() -> str | None:
        found = (_describe(name, by, each, sets[name], held_out) for name, by, each in pairs(sets))
        return next(filter(None, found), None)

    if not (message := first_overlap()):
        unknown = {name for name, _, each in pairs(sets) if not _is_within(each, sets[name])}
        unknown |= {"train"} if trains and (unknown or must_record) else set()
        fetchers = {name: builder.fetcher(name, datasets[name]) for name in sets if name in unknown}
        trainer, size = plan.trainer, sets["train"].size if trains else 0
        loaded = (trainer.steps or 0) * trainer.stride + (trainer.epochs or 0) * size
        affordable = int(_SHARE_OF_RUN * loaded)
        sets = sample_sets.with_fingerprints(sets, fetchers, affordable, is_undecided)
        message = first_overlap()
    return message, sets.get("train")


def _changes(run: RunFolder, since: int = 0) -> list[str]:
    lines = []
    for change in (each for each in record_of(run).changes if each["step"] >= since):
        lines += (diff := change.get("diff", []))
        # A repeated command records its overrides, also those that have changed nothing.
        if any(line.startswith(("data.val", "data.test")) for line in diff):
            lines += change["overrides"]
    return lines


def _began_unchecked(run: RunFolder, is_new: bool) -> bool:
    """Return whether a release without this check has stored the run, or begun its sweep."""
    if not is_new:
        return not sample_sets.is_saved(run)
    points = run.dir.parent.glob("[0-9]*/config.yaml") if record_of(run).in_sweep else ()
    runs = [run, *(RunFolder(file.parent) for file in points)]
    return any(
        "may_overlap" not in each.config["data"]
        or "data.may_overlap: null -> False" in _changes(each)
        for each in runs
    )


def _describe(
    name: str, run: str | None, trained: SampleSet, ours: SampleSet, held_out: list[str]
) -> str | None:
    key = f"data.{name.replace('/', '.')}"
    whose = f"samples that {run} was trained on" if run else "samples of data.train"
    fix = "Split the data as that run's config.yaml does, or hold out other data."
    if share := _shared_part(trained, ours):
        fix = fix if run else "Give both the same split, as with split: train and split: val."
        return f"{key} holds {whose}: {share:.1%} of it is the same rows of the same data. {fix}"
    match = _match(trained, ours)
    if not (match.is_overlap or _begin_with_same_draws(trained, ours)):
        return None
    if not run:
        fix = "Give it other samples."
    if not (run or ours.is_traced):
        fix = (
            "All datasets are built from one seed, so that a random split agrees with its other "
            "half. If this one draws its samples from the global RNG, and nothing that it has to "
            f"share with data.train, add: {key}._seed_={held_out.index(name) + 1}\n"
            "Otherwise give it another seed of its own, or split one dataset in two."
        )
    found = f"{match.equal:,} of the {len(ours.fingerprints):,} that were compared"
    found = found if match.is_overlap else "both begin with the same inputs"
    return f"{key} holds {whose}: {found}. {fix}"


def _begin_with_same_draws(trained: SampleSet, ours: SampleSet) -> bool:
    """Find inputs that were drawn twice from one seed, even if the noise drawn next differs."""
    both = sorted(trained.opening.keys() & ours.opening.keys())
    theirs, own = ([each.opening[index] for index in both] for each in (trained, ours))
    # At one size, a seed repeats whole samples. Other matches are the same users or places.
    if theirs != own or trained.draws or ours.draws or trained.size == ours.size:
        return False
    # Draws are distinct fractions that go up and down, unlike ids, a grid or a clock.
    numbers = [number for number, _ in own if number % 1]
    turns = numpy.count_nonzero(numpy.diff(numpy.diff(numbers) > 0))
    return len(set(numbers)) >= max(8, len(own)) and bool(turns >= 3)


def _same_source(trained: SampleSet) -> dict[int, list[Stretches]]:
    """Return the stretches by each hash of their source."""
    found: dict[int, list[Stretches]] = {}
    for each in trained.stretches:
        for name in {each.content, each.path}:
            found.setdefault(name, []).append(each)
    return found


def _is_within(trained: SampleSet, ours: SampleSet) -> bool:
    """Return whether both come from the same sources, so that comparing their rows is enough."""
    known = _same_source(trained)
    is_known = all(each.content in known or each.path in known for each in ours.stretches)
    return ours.is_traced and trained.is_traced and is_known


def _shared_part(trained: SampleSet, ours: SampleSet) -> float:
    """Return the share of our rows or text that is trained on."""
    known, shared, total, slack = _same_source(trained), 0.0, 0.0, 0
    for own in ours.stretches:
        total += (own.stops - own.starts).sum()
        lengths = [0]
        for other in known.get(own.content, []) + known.get(own.path, []):
            lengths.append(int((_before(other, own.stops) - _before(other, own.starts)).sum()))
            if own.window and abs(own.window - other.window) > 1:
                slack = max(slack, own.window, other.window)
        shared += max(lengths)
    # Another context or tokenizer rounds the same split to another place.
    allowed = min(max(2 * slack, _LEAST_SHARE * total), total / 2) if slack else 0
    return shared / total if shared > allowed else 0


def _before(stretches: Stretches, places: numpy.ndarray) -> numpy.ndarray:
    """Return how much of the stretches lies before each place."""
    last = numpy.maximum(stretches.starts.searchsorted(places, "right") - 1, 0)
    lengths = stretches.stops - stretches.starts
    inside = numpy.clip(places - stretches.starts[last], 0, lengths[last])
    return numpy.asarray((lengths.cumsum() - lengths)[last] + inside)


class _Match(NamedTuple):
    equal: int = 0
    """The held-out samples that equal a training sample."""
    chance: float = 1.0
    """How likely as many matches are, if both sides are drawn from the same data."""
    is_large: bool = False
    is_overlap: bool = False


def _match(trained: SampleSet, ours: SampleSet) -> _Match:
    """Tell shared samples from natural duplicates, which are as common within a side as across.

    If both sides are drawn from the same data, the copies of a value fall on either side by chance.
    So among the values with equally many copies, a known share is on both sides.
    """
    theirs, own = len(trained.fingerprints), len(ours.fingerprints)
    if not (theirs and own) or _is_within(trained, ours):
        return _Match()
    values = numpy.array(trained.fingerprints + ours.fingerprints, "i8")
    _, numbers, copies = numpy.unique(values, return_inverse=True, return_counts=True)
    own_copies = numpy.bincount(numbers[theirs:], minlength=len(copies))
    is_on_both = (own_copies > 0) & (own_copies < copies)
    share, chance = own / len(values), 1.0
    for count in set(copies[is_on_both].tolist()):
        # Under one seed, samples that are drawn around a few centres look like repeats of those.
        if count == 2 or not (trained.draws or ours.draws):
            expected, seen = 1 - share**count - (1 - share) ** count, is_on_both[copies == count]
            chance = min(chance, _binomial_tail(int(seen.sum()), len(seen), expected))
    matches = int(own_copies[is_on_both].sum())
    is_large = matches / own * max(1, trained.size / theirs) >= _LEAST_SHARE
    is_all = matches == own and len(copies) == theirs and own_copies.max() == 1
    is_unlikely = chance < (_BY_CHANCE_IF_ALL if is_all else _BY_CHANCE)
    return _Match(matches, chance, is_large, is_large and is_unlikely)


def _binomial_tail(hits: int, trials: int, probability: float) -> float:
    """Return Chernoff's bound on the chance of at least so many hits."""
    if (rate := hits / trials) <= probability:
        return 1.0
    misses = (trials - hits) * math.log((1 - probability) / (1 - rate)) if rate < 1 else 0
    return math.exp(hits * math.log(probability / rate) + misses)
