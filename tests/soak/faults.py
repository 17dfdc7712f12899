"""Each kind of fault: how it is dealt, and what regkit has promised to do about it.

A live fault is a generator. It strikes and yields what it did, or None if it found no target.
Then the command ends, and it checks the outcome. It sets `trial.missed` if nothing came of it.
"""

import contextlib
import functools
import os
import signal
from pathlib import Path

from command import Command

from regkit.runs import checkpoints, locks
from regkit.runs.folder import LAUNCHER_LOCK, MAIN_RANK_LOCK
from regkit.runs.run_json import RunJson
from regkit.runtime.signals import STOP_SIGNALS

NOISE = "Traceback|Exception ignored|terminate called"


def _ranks(trial, command):
    return command.family()[2 if trial.is_supervised else 0]


def strike(rng, processes, number):
    with contextlib.suppress(ProcessLookupError):
        if processes:
            os.kill(processes[index := rng.randrange(len(processes))].pid, number)
            return f"number {index} of {len(processes)}"
    return None


def _expect_a_crash(trial, command, words):
    if command.status == 0:  # it was restarted, or had no more need of that process
        assert trial.status == "finished"
    else:
        assert (command.status, trial.status) == (1, "failed")
        assert not trial.restarts, "it was not restarted"
        assert words in command.output


def kill_launcher(trial, command):
    before = trial.status_at_start
    os.kill(command.pid, signal.SIGKILL)
    yield "SIGKILL"
    trial.missed |= command.status == 0
    assert command.status == -signal.SIGKILL or (command.status, trial.status) == (0, "finished")
    assert trial.status in ("dead", "finished", before)


def kill_rank(trial, command):
    if not trial.is_supervised:
        yield from kill_launcher(trial, command)
        return
    yield strike(trial.rng, _ranks(trial, command), signal.SIGKILL)
    _expect_a_crash(trial, command, "was killed by SIGKILL")


def kill_worker(trial, command):
    workers = command.family()[3 if trial.is_supervised else 1] if command.step else []
    yield strike(trial.rng, workers, signal.SIGKILL)
    _expect_a_crash(trial, command, "loader worker was killed by SIGKILL")


def kill_forkserver(trial, command):
    """The process between the launcher and its ranks."""
    yield strike(trial.rng, command.family()[1][:1], signal.SIGKILL)
    _expect_a_crash(trial, command, "killed")


def stop(number, trial, command):
    ranks, before = _ranks(trial, command), trial.status_at_start
    whom = trial.rng.choice(["the launcher", "the group", "a rank"][: 3 if ranks else 2])
    if whom != "a rank":
        os.kill(command.pid if whom == "the launcher" else -command.pid, number)
    elif not strike(trial.rng, ranks, number):
        yield None
    command.listen()
    phase, had_stepped = command.phase, bool(command.step)
    if trial.is_supervised and whom != "a rank":
        # Whoever waits at a line may be the launcher, or hold a lock that the launcher needs.
        lock = trial.folder / ".record.lock"
        command.wait_until(lambda: command.has_relayed or not ranks or locks.is_held(lock))
        if not command.has_relayed:
            command.go_on()
        command.wait_until(lambda: command.has_relayed)
    step = command.step or trial.start_step
    yield f"to {whom}"
    if trial.status == "finished":
        assert command.status == 0
    elif "Stopped by" in command.output:
        assert (command.status, trial.status) == (128 + number, "stopped")
        assert trial.run.step == max(trial.saved_steps, default=0), "it stopped without saving"
        assert not trial.run.step or f"checkpoint is step {trial.run.step}." in command.output
    else:  # before it had taken the folder; a shell shows both as 128 + the number
        assert phase in ("start-up", "folder") and not had_stepped
        assert command.status in (-number, 128 + number)
        assert trial.status == before
        return
    assert trial.run.step <= step + 2, f"it was told at step {step}"


def full_disk(trial, command):
    yield trial.disk.fill(trial.rng, [each for same in command.family() for each in same])
    trial.disk.free()
    if command.status == 0:
        assert trial.status == "finished"
        trial.missed = True
        return
    assert command.status == 1 or (command.status == 2 and not command.step)
    assert "Free some space" in command.output
    # With no room for run.json either, it cannot say that it has failed.
    assert trial.status in ("failed", "dead", trial.status_at_start)
    saved = max(trial.saved_steps, default=0)
    assert saved >= trial.start_step or not trial.status, "it cost a checkpoint"


def two_at_once(trial, command):
    rival = Command(trial.arguments())
    if command.place:  # the first waits at its line, so they are sure to meet
        rival.wait_until()
    command.go_on()
    rival.finish()
    yield f"{rival.arguments[0]} exited with {rival.status}"
    trial.check_output(rival)
    assert trial.status == "finished"
    (loser,) = [each for each in (command, rival) if "Finished at" not in each.output]
    assert sorted([command.status, rival.status]) == [0, loser.status]
    assert {0: "Already finished", 2: "is still running"}[loser.status] in loser.output
    assert len(trial.run.read_record()["attempts"]) == trial.attempts_at_start + 1


def _damage_checkpoint(change, trial):
    folder = checkpoints.folder_for(trial.run.checkpoints_dir, trial.sound_steps[-1])
    file = trial.rng.choice(sorted(filter(Path.is_file, folder.rglob("*"))))
    trial.backups[file] = folder.stat().st_ino, (content := file.read_bytes())
    file.unlink()
    if change:
        file.write_bytes(change(content, trial.rng.randrange(8 * len(content))))
    return f"{folder.name}/{file.relative_to(folder)}"


def _flipped(content, bit):
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    return changed


def tear_metrics(trial):
    content = trial.run.metrics_file.read_bytes()
    last = content.splitlines(keepends=True)[-1]
    cut = trial.rng.randrange(1, len(last)) if len(last) > 1 else 0
    is_new = trial.rng.random() < 0.5 and content.endswith(b"\n")
    trial.run.metrics_file.write_bytes(content + last[:cut] if is_new else content[: -cut or None])
    assert isinstance(trial.run.metrics, list)
    return f"{cut} bytes of a new line" if is_new else f"the last line lost {cut} bytes"


def stale_lock(trial):
    """A process dies with every lock in its hands, and with a request to cancel it unanswered."""
    if not (pid := os.fork()):
        try:
            with contextlib.ExitStack() as stack:
                for name in (LAUNCHER_LOCK, MAIN_RANK_LOCK):
                    (trial.folder / name).write_text(f"{os.getppid()}\n")
                    stack.enter_context(locks.holding(trial.folder / name))
                stack.enter_context(RunJson(trial.run.dir).editing_as_stored())
                (trial.folder / ".cancel").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    return "all three"


LIVE = {
    "SIGKILL launcher": kill_launcher,
    "SIGKILL rank": kill_rank,
    "SIGKILL worker": kill_worker,
    "SIGKILL forkserver": kill_forkserver,
    **{number.name: functools.partial(stop, number) for number in STOP_SIGNALS},
    "full disk": full_disk,
    "two at once": two_at_once,
}
AT_REST = {
    "truncated file": functools.partial(_damage_checkpoint, lambda old, bit: old[: bit // 8]),
    "flipped file": functools.partial(_damage_checkpoint, _flipped),
    "missing file": functools.partial(_damage_checkpoint, None),
    "torn metrics": tear_metrics,
    "stale lock": stale_lock,
}
