"""Divides what a study has left to do into pieces, each of which runs one run for a while."""

from contextlib import suppress
from typing import NamedTuple

from regkit.runs.studies import RESULTS, BlockedError, Point, Stage, StudyFolder
from regkit.studies.searching import search_of


class Work(NamedTuple):
    """A point, or a place in a search's round, which a trial gets once the round is due."""

    stage: str
    point: str
    """For a place in a round, the name of the search's first trial."""
    round: int | None = None
    place: int = 0


def remaining(study: StudyFolder) -> dict[Work, list[Work]]:
    """Return each piece with those that have to end before it, which also come before it here."""
    found: dict[Work, list[Work]] = {}
    for stage in study.stages.values():
        groups = [_among(found, str(stage.after), names) for names in stage.groups]
        last_round: dict[int | None, list[Work]] = {}
        for point in stage.points:
            is_by_name = point.group is None
            after = (
                _among(found, str(stage.after), [str(point.after)])
                if is_by_name
                else groups[point.group or 0]
            )
            if point.is_trial and not point.values["trial"]:
                last_round[point.search] = _add_search(found, study, stage, point, after)
            elif not point.is_trial and not is_done(study, point):
                found[Work(stage.name, point.name)] = last_round.get(point.search, after)
    return found


def _among(found: dict[Work, list[Work]], stage: str, names: list[str]) -> list[Work]:
    return [work for name in names if (work := Work(stage, name)) in found]


def is_done(study: StudyFolder, point: Point) -> bool:
    """Return whether a point has its result. A deleted export is written again."""
    if (run := study.run_of(point)) and (record := study.finished_record(run)):
        return not record.export or run.weights_file.exists()
    return study.status_of(point) in RESULTS


def _add_search(
    found: dict[Work, list[Work]], study: StudyFolder, stage: Stage, first: Point, after: list[Work]
) -> list[Work]:
    search = search_of(study, stage.name, first.search or 0)
    if not study.run_of(first) and study.status_of(first) == "diverged":  # as its parent has
        return after
    has_failed = search.has_failed()
    for number, round in enumerate(search.rounds):
        places = list(range(round.size))
        with suppress(BlockedError):
            members = enumerate(search.members(number))
            left = [place for place, each in members if not search.is_settled(round, each)]
            places = places if has_failed else left
        pieces = [Work(stage.name, first.name, number, place) for place in places]
        found |= dict.fromkeys(pieces, after)
        after = pieces or after
    return after
