"""The program that does one piece of a study's work, from the code and configs as launched.

`python -m regkit.studies.point FILE LINE` does the piece on that line of a launch's FILE. Under
SLURM, `--find` before them only gets the run ready and writes its folder to descriptor 3, and
`--rank RUN` is then each of srun's tasks.
"""

import json
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from regkit.config.secrets import redact
from regkit.config.yaml_files import tree_from_yaml
from regkit.debug.installing import install_builtins
from regkit.kinds.plan import check_experiment
from regkit.launchers import attempt, forkserver, worker
from regkit.lifecycle import changes, start
from regkit.lifecycle.preparing import claim
from regkit.registry.errors import UserError, describe
from regkit.registry.plugins import code_from, equivalent_code_from
from regkit.registry.snapshot import Snapshot
from regkit.runs import locks
from regkit.runs.durable import StorageError, writing
from regkit.runs.exclusive import sole_writer
from regkit.runs.folder import RunFolder, active_job, is_live, record_of
from regkit.runs.run_json import RunJson, read_versioned
from regkit.runs.studies import RECORD, BlockedError, Point, StudyFolder
from regkit.runtime import cancel, signals, world
from regkit.runtime.captured_output import redacted
from regkit.runtime.cuda_guard import cuda_forbidden
from regkit.studies import tables
from regkit.studies.configs import Wanted, request_of, wanted_by
from regkit.studies.searching import Search, UnusedError
from regkit.studies.versions import Versions
from regkit.studies.work import Work, is_done

_LOCK = ".point.lock"


@contextmanager
def prepared(study: StudyFolder, work: Work) -> Iterator[RunFolder | None]:
    """Yield the run to go on with, if any. It is found or made, linked and queued."""
    stage, search, round = study.stages[work.stage], None, None
    point = stage.by_name[work.point]
    parent = study.parent_of(point)
    if point.search is not None:
        search = Search(study, stage, point.search)
    if search and work.round is not None:
        if work.place >= len(members := search.members(work.round)):
            raise BlockedError("too few trials have got this far")
        point, round = members[work.place], search.rounds[work.round]
    with _recording_refusal(study, point), cuda_forbidden():
        run, wanted = _find_or_create(study, point, search.values(point) if search else {}, parent)
    # Two points may ask for the same run, as do two trials that have drawn the same values.
    with locks.holding(run.dir / _LOCK, patience=math.inf):
        while is_live(run) or active_job(run) not in (None, world.job_id()):
            time.sleep(0.5)
        is_settled = search.is_settled(round, point) if search and round else is_done(study, point)
        if is_settled and study.status_of(point) != "failed":
            yield None
            return
        with ExitStack() as stack, writing(run.output_file):
            claim(run.dir, stack)
            run.output_file.parent.mkdir(exist_ok=True)
            RunJson(run.dir).keep_checkpoints(*stage.keeps)
            RunJson(run.dir).set_pause(stage.metric, round.pause if round else None)
            Versions(study).refresh_code(run, wanted.plan)
            changes.keep_stored_defaults(run, wanted.plan)
            changes.amend(run, wanted.plan, ())
        yield run


@contextmanager
def _recording_refusal(study: StudyFolder, point: Point) -> Iterator[None]:
    study.refusal_file(point).unlink(missing_ok=True)
    try:
        yield
    except (UnusedError, UserError) as error:
        if not isinstance(error, StorageError):
            study.refuse(point, describe(error) if isinstance(error, UserError) else str(error))
        raise


def _find_or_create(
    study: StudyFolder, point: Point, drawn: dict[str, object], parent: RunFolder | None
) -> tuple[RunFolder, Wanted]:
    stage, versions, template = study.stages[point.stage], Versions(study), None
    number, values = point.template_for(drawn)
    if number is not None:
        template = tree_from_yaml(study.template_file(number).read_text(encoding="utf-8"))
    wanted = wanted_by(stage, values, template, parent)
    hashes = versions.hashes(stage, wanted)
    if path := versions.changed_since_launch(wanted.plan, hashes):
        raise BlockedError(
            f"{path} has changed since the study was launched. Put it back, or repeat `regkit "
            "study`, which redoes the points that have read it."
        )
    # Without this lock, two points that ask for the same run would each make one.
    with sole_writer(study.dir / f"{point.stage}.{versions.config_hash(wanted.plan, hashes)}"):
        if isinstance(run := versions.find(point, wanted, hashes), str):
            reason, run = run, versions.create(point, wanted, hashes)
            RunJson(run.dir).update_point({"reason": reason})
    with sole_writer(study.dir / RECORD):
        if read_versioned(study.dir / RECORD)["launch"] != study.record["launch"]:
            raise BlockedError("the study has been launched again")
        study.link(point, run)
    request = request_of(study, point, drawn, parent)
    RunJson(run.dir).update_point(versions.to_remember(run, request, wanted, hashes))
    return run, wanted


def _record_downloads(study: StudyFolder, run: RunFolder) -> None:
    """Fingerprint the files that the run has downloaded, so that a later change to them shows."""
    if not all(digest for _, digest in record_of(run).point["inputs"].values()):
        with suppress(UserError), equivalent_code_from(Snapshot.open(run.code_dir)):
            versions, plan = Versions(study), check_experiment(run.config_file)
            hashes = versions.hashes_of_files(plan)
            for each in hashes.values() if run.status == "finished" else ():
                each[1] = each[1] or "empty"  # so later files do not count as its downloads
            RunJson(run.dir).update_point(versions.to_remember(run, None, Wanted(plan, []), hashes))


def _run_here(study: StudyFolder, run: RunFolder) -> int:
    print(f"Its output is in {run.output_file}", flush=True)
    with run.output_file.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    with redacted([run.config_file]):
        try:
            status = attempt.report(start.resume(run.dir, (), "loaded"))
        except UserError as error:
            print(describe(error), file=sys.stderr)
            return 2
    while run.is_active():  # on a cluster, in a study that also has stages to run here
        if signals.listener.received:
            cancel.cancel(run.dir, timeout=60)
        time.sleep(0.5)
    _record_downloads(study, run)
    return status


def main(file: Path, line: int, only_finds: bool) -> int:
    signals.listener.owns_process = True
    study = StudyFolder.as_launched(file.parent)
    work = Work(*json.loads(file.read_text(encoding="utf-8").splitlines()[line]))
    os.chdir(study.home)
    with ExitStack() as stack:
        stack.enter_context(nullcontext() if only_finds else forkserver.forked_early())
        stack.enter_context(code_from(Snapshot.open(study.launch_dir / "code")))
        stack.enter_context(install_builtins())
        try:
            run = stack.enter_context(prepared(study, work))
        except (BlockedError, UnusedError) as reason:
            run = None
            print(f"{work.stage}/{work.point} does not run: {reason}")
        if run and only_finds:
            RunJson(run.dir).set_submitted(world.job_id() or "", is_slurm=True)
            os.write(3, os.fsencode(run.dir))
        elif run:
            stack.enter_context(signals.listening())
            return _run_here(study, run)
        elif only_finds:
            tables.write(StudyFolder(study.dir))
    return 0


def _as_rank(folder: Path) -> int:
    status = worker.main(str(folder))
    if world.current().rank == 0:
        study = StudyFolder(folder.parents[2])
        _record_downloads(study, RunFolder(folder))
        tables.write(study)
    return status


if __name__ == "__main__":
    mode, *arguments = sys.argv[1:] if sys.argv[1].startswith("--") else ["", *sys.argv[1:]]
    place = Path(arguments[0])
    with redacted([place / "config.yaml"]) if mode == "--rank" else nullcontext():
        try:
            with signals.bounded_exit():
                if mode == "--rank":
                    sys.exit(_as_rank(place))
                sys.exit(main(place, int(arguments[1]), mode == "--find"))
        except UserError as error:
            print(redact(describe(error)), file=sys.stderr)
            sys.exit(2)
