"""Starts a study or continues one, here or as SLURM arrays."""

import json
import logging
import shlex
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path

from regkit.launchers import forkserver, slurm
from regkit.lifecycle.preparing import claim
from regkit.registry.errors import UserError
from regkit.runs import creation, slurm_jobs
from regkit.runs.attempts import last_error_line
from regkit.runs.durable import replace_file, writing
from regkit.runs.exclusive import sole_writer
from regkit.runs.folder import RunFolder, active_job, record_of
from regkit.runs.own_files import free_name, refuse_taken
from regkit.runs.run_json import RunJson, now
from regkit.runs.studies import (
    LAUNCHES,
    RECORD,
    TABLES,
    VERSIONS,
    BlockedError,
    Point,
    StudyFolder,
    is_study,
    was_changed,
)
from regkit.runs.text import show_number, show_path
from regkit.runtime import signals, world
from regkit.runtime.cuda_guard import cuda_forbidden
from regkit.runtime.logs import each_message_once
from regkit.studies import tables
from regkit.studies.planning import PlannedStudy
from regkit.studies.searching import search_of
from regkit.studies.work import Work, remaining
from regkit.sweeps.pool import Processes, record_if_killed

Ended = tuple[StudyFolder, int]
"""The study, and the signal that stopped it or 0."""
_LARGEST_ARRAY = 1000  # SLURM's default MaxArraySize is 1001
_PROGRESS_SECONDS = 30
_log = logging.getLogger(__name__)


@contextmanager
def planned(file: Path, out: Path) -> Iterator[PlannedStudy]:
    """Yield the study's plan, made in the study file's folder, to which its paths are relative."""
    if world.current().size > 1:
        raise UserError("A study starts its points itself. Run it once, without srun or torchrun.")
    file, out = file.expanduser().resolve(), creation.local_path(out)
    with tempfile.TemporaryDirectory() as scratch, cuda_forbidden():
        with chdir(file.parent if file.is_file() else Path.cwd()), each_message_once():
            study = PlannedStudy(file, out, Path(scratch).resolve())
        yield study


def start(file: Path, out: Path, jobs: int | None) -> Ended:
    with ExitStack() as stack:
        if is_study(out):  # first, so that no other command changes what the plan finds
            claim(out.expanduser().resolve(), stack)
        plan = stack.enter_context(planned(file, out))
        earlier = StudyFolder(plan.dir) if is_study(plan.dir) else None
        _refuse_users_files(plan, earlier)
        if not earlier:
            claim(plan.dir, stack)
        if earlier and earlier.active_jobs() and earlier.record["digest"] == plan.digest():
            _log.info("Nothing has changed, and its jobs are under way.")
            return earlier, 0
        _log.info(plan.summary())
        study = store(plan, earlier, jobs)
        _run_remaining(study)
        return study, signals.listener.received


def _refuse_users_files(plan: PlannedStudy, earlier: StudyFolder | None) -> None:
    with writing(plan.dir):
        plan.dir.mkdir(parents=True, exist_ok=True)
    known = earlier.stages if earlier else {}
    stages = [n for n in plan.stages if n not in known and not (plan.dir / n / VERSIONS).is_dir()]
    refuse_taken(plan.dir, [*stages, "run.json", "sweep.json"])
    new = plan.record["tables"].keys() - (earlier.record["tables"] if earlier else ())
    if (plan.dir / TABLES).exists():
        refuse_taken(
            plan.dir / TABLES, [f.name for name in new for f in tables.files_of(plan, name)]
        )


def resume(folder: Path, jobs: int | None) -> Ended:
    """Go on with the study as it was last launched, whatever has become of its files."""
    with ExitStack() as stack, cuda_forbidden():
        claim(folder.expanduser().resolve(), stack)
        study = StudyFolder(folder)
        if not study.active_jobs():
            study.record["at_a_time"] = jobs or study.record["at_a_time"]
            for point in study.points():
                if (run := study.run_of(point)) and was_changed(record_of(run)):
                    study.link_of(point).unlink()
            _run_remaining(study)
        return study, signals.listener.received


def store(plan: PlannedStudy, earlier: StudyFolder | None, jobs: int | None) -> StudyFolder:
    """Save the plan as the study's state, and remove the links to runs that no longer fit."""
    before, record = earlier.record if earlier else {}, plan.record
    record |= {"created": before.get("created") or now(), "digest": plan.digest()}
    record["at_a_time"] = jobs or before.get("at_a_time")
    is_same = before.get("digest") == record["digest"] and not remaining(plan)
    taken = [int(each.name) for each in plan.dir.glob(f"{LAUNCHES}/[0-9]*")]
    record["launch"] = before["launch"] if is_same else max(taken, default=0) + 1
    if not is_same:
        creation.store_code(plan.code, plan.launch_dir / "code")
        for number, text in enumerate(plan.templates.texts):
            replace_file(plan.template_file(number), text.encode())
        replace_file(plan.launch_dir / RECORD, plan.encoded())
    if earlier:
        _withdraw(earlier, plan)
    with sole_writer(plan.dir / RECORD) as write:
        wanted = {plan.link_of(each): plan.run_of(each) for each in plan.points()}
        for link in (each for each in plan.dir.glob("*/*") if _is_link_to_version(each)):
            if (run := wanted.get(link)) is None or link.readlink().name != run.dir.name:
                link.unlink()
        for name in before.get("tables", {}).keys() - record["tables"].keys():
            for file in tables.files_of(plan, name):
                file.unlink(missing_ok=True)
        write(plan.encoded())
    for point in plan.points():
        decision = plan.decisions[str(point)]
        if decision.run:
            plan.link(point, decision.run)
        if decision.run and decision.facts:
            RunJson(decision.run.dir).update_point(decision.facts)
        if decision.is_refused:
            plan.refuse(point, decision.reason)
    return StudyFolder(plan.dir)


def _is_link_to_version(path: Path) -> bool:
    return path.is_symlink() and path.readlink().parts[0] == VERSIONS


def _withdraw(earlier: StudyFolder, plan: PlannedStudy) -> None:
    """Stop an earlier launch's jobs, apart from those that are running a run which still fits."""
    if jobs := earlier.active_jobs():
        slurm_jobs.cancel(jobs, "--state=PENDING")
        fitting = {run.dir for run in map(plan.run_of, plan.points()) if run}
        runs = (run for run in map(earlier.run_of, earlier.points()) if run)
        active = {run.dir: job for run in runs if (job := active_job(run))}
        slurm_jobs.cancel([job for folder, job in active.items() if folder not in fitting])
        plan.record["jobs"] = jobs


def _run_remaining(study: StudyFolder) -> None:
    tables.write(study)
    if not (work := remaining(study)):
        return
    if _is_on_slurm(study, work):
        _submit(study, work)
    else:
        try:
            _run_here(study, work)
        finally:
            tables.write(study)


def _point_of(study: StudyFolder, piece: Work) -> Point:
    return study.stages[piece.stage].by_name[piece.point]


def _is_on_slurm(study: StudyFolder, work: dict[Work, list[Work]]) -> bool:
    return all(_point_of(study, piece).script is not None for piece in work)


def _write_work(study: StudyFolder, pieces: list[Work]) -> Path:
    file = free_name(study.launch_dir / "work", "{name}-{number}.jsonl")
    replace_file(file, "".join(json.dumps(piece) + "\n" for piece in pieces).encode())
    return file


def _run_here(study: StudyFolder, work: dict[Work, list[Work]]) -> None:
    file, waiting = _write_work(study, list(work)), dict(enumerate(work))
    pieces, unfinished, said_at = list(work), set(work), time.monotonic()
    began = now()
    with forkserver.opened() as source:
        pool = Processes[int](study.dir, study.record["at_a_time"], source)
        while pool.running or (waiting and pool.has_room):
            ready = (n for n, piece in waiting.items() if unfinished.isdisjoint(work[piece]))
            if pool.has_room and (line := next(ready, None)) is not None:
                del waiting[line]
                pool.launch(line, "regkit.studies.point", [file, line], _log_of(file, line))
                continue
            while not (ended := pool.poll()):
                if time.monotonic() - said_at > _PROGRESS_SECONDS:
                    said_at = time.monotonic()
                    _log.info(_progress_line(study, [pieces[n] for n, _ in pool.running.values()]))
            for line, status in ended:
                unfinished.remove(pieces[line])
                news = _conclude(study, pieces[line], status, _log_of(file, line), began)
                _log.info(f"[{len(work) - len(unfinished)}/{len(work)}] {news}")
                said_at = time.monotonic()


def _log_of(work_file: Path, line: object) -> Path:
    return work_file.with_suffix("") / f"{line}.log"


def _point_and_run(study: StudyFolder, piece: Work) -> tuple[Point, RunFolder | None]:
    """Return the point that a piece of work stands for, and its run if it has one."""
    point = _point_of(study, piece)
    if piece.round is not None:
        search = search_of(study, piece.stage, point.search or 0)
        if piece.place >= len(members := search.members(piece.round)):
            raise BlockedError("too few trials have got this far")
        point = members[piece.place]
    return point, study.run_of(point)


def _progress_line(study: StudyFolder, pieces: list[Work]) -> str:
    lines = []
    for piece in pieces:
        with suppress(BlockedError):
            point, run = _point_and_run(study, piece)
            total = run and record_of(run).total_steps
            lines.append(
                f"{point} is at step {run.step} of {total}"
                if run and total
                else f"{point} is running"
            )
    return f"  {'; '.join(lines)}"


def _conclude(study: StudyFolder, piece: Work, exit_status: int, log: Path, began: str) -> str:
    try:
        study.parent_of(_point_of(study, piece))
        point, run = _point_and_run(study, piece)
    except BlockedError as cause:
        return f"{piece.stage}/{piece.point} is blocked: {cause}"
    if run is None:
        said = log.read_text(errors="replace").strip() if log.exists() else ""
        return f"{point} has no run. {said}"
    if run.status == "finished" and record_of(run).attempts[-1]["started"] < began:
        return f"{point} is kept, as it would be made from the same again"
    record_if_killed(run, exit_status)
    stage, status = study.stages[point.stage], study.status_of(point)
    value = run.summary.get(stage.metric) if stage.kind != "predict" else None
    status += f" at step {run.step}" * (status == "paused")
    result = f", {stage.metric} {show_number(value)}" if isinstance(value, float) else ""
    reason = record_of(run).point.get("reason") if len(record_of(run).attempts) == 1 else None
    where = ""
    if status == "failed":
        where = f": {last_error_line(run)}\n  See {show_path(study.link_of(point))}/logs/output.log"
    return f"{point} {status}{result}{f' (redone: {reason})' if reason else ''}{where}"


def arrays_of(study: StudyFolder, work: dict[Work, list[Work]]) -> list[list[Work]]:
    """Group the pieces that need the same resources and may run at the same time."""
    groups: dict[object, list[Work]] = {}
    for piece in work:
        point = _point_of(study, piece)
        run = study.run_of(point) if piece.round is None else None
        # One that is under way from an earlier launch waits for that job, and then looks again.
        key = piece.stage, piece.round, point.script, bool(run and active_job(run))
        groups.setdefault(key, []).append(piece)
    order = {name: number for number, name in enumerate(study.stages)}
    ordered = sorted(
        groups.values(), key=lambda g: (order[g[0].stage], g[0].round is None, g[0].round)
    )
    return [g[n : n + _LARGEST_ARRAY] for g in ordered for n in range(0, len(g), _LARGEST_ARRAY)]


def _options(study: StudyFolder, pieces: list[Work], after: list[str]) -> list[str]:
    limit = f"%{at_a_time}" if (at_a_time := study.record.get("at_a_time")) else ""
    # afterany, so that a failed point holds up only the elements that find it to be their parent.
    waits = [f"--dependency=afterany:{':'.join(after)}"] if after else []
    return [f"--array=0-{len(pieces) - 1}{limit}", *waits]


def _submit(study: StudyFolder, work: dict[Work, list[Work]]) -> None:
    job_of: dict[Work, str] = {}
    study.record["jobs"] = study.active_jobs()
    for pieces in arrays_of(study, work):
        runs = (study.run_of(_point_of(study, each)) for each in pieces if each.round is None)
        after = [job for run in runs if run and (job := active_job(run))]
        after += {job_of[each] for piece in pieces for each in work[piece]}
        file = _write_work(study, pieces)
        with writing(logs := file.with_suffix("")):
            logs.mkdir()
        options = _options(study, pieces, sorted(each.partition(";")[0] for each in after))
        options += [f"--output={slurm.file_pattern(logs)}/%a.log", f"--chdir={study.home}"]
        script = study.record["scripts"][_point_of(study, pieces[0]).script]
        job = slurm.submit(script, file.with_suffix(".sbatch"), options, [str(file)])
        job_of |= dict.fromkeys(pieces, job)
        study.record["jobs"].append(job)
        with sole_writer(study.dir / RECORD) as write:
            write(study.encoded())


def preview(plan: PlannedStudy) -> str:
    """Say what would run and why, with the SLURM scripts."""
    lines, work = [plan.summary(most=None)], remaining(plan)
    names: dict[Work, str] = {}
    for number, pieces in enumerate(arrays_of(plan, work) if _is_on_slurm(plan, work) else (), 1):
        after = sorted({names[each] for piece in pieces for each in work[piece]})
        names |= dict.fromkeys(pieces, f"JOB{number}")
        command = shlex.join(["sbatch", *_options(plan, pieces, after)])
        script = plan.record["scripts"][_point_of(plan, pieces[0]).script]
        lines += [f"\nJOB{number}, of {pieces[0].stage}: {command}", script.rstrip()]
    return "\n".join(lines)
