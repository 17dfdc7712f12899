"""The private folder through which a run's processes share one prompt.

Files reach every node, need no open port, and belong to the run's owner.
"""

import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from regkit.registry.errors import UserError
from regkit.runs import locks
from regkit.runtime import active, world

NAME = ".debug"
POLL_SECONDS = 0.03
_FIRST_PID = os.getpid()


def read(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except FileNotFoundError:
        return ""


def append(file: Path, text: str) -> None:
    with file.open("a", encoding="utf-8", errors="backslashreplace") as stream:
        stream.write(text)


class SharedFolder:
    def __init__(self, parent: Path) -> None:
        self.parent, self.dir = parent, parent / NAME

    @classmethod
    def here(cls) -> "SharedFolder":
        """Return the run's folder or, outside a run, one that the script's local ranks share."""
        if folder := active.folder():
            return cls(folder)
        script = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else _FIRST_PID
        name = (
            f"{world.job_id()}.{os.environ['SLURM_STEP_ID']}" if world.started_by_srun() else script
        )
        shared = cls(Path(tempfile.gettempdir(), f"regkit-{os.getuid()}-{name}"))
        shared.parent.mkdir(mode=0o700, exist_ok=True)
        _check_private(shared.parent)
        return shared

    def open(self) -> Path:
        self.dir.mkdir(mode=0o700, exist_ok=True)
        _check_private(self.dir)
        return self.dir

    def clear(self) -> None:
        shutil.rmtree(self.dir, ignore_errors=True)

    def waiting(self) -> dict[str, str]:
        """Return the place of each process that has the prompt or wants it, by `rank.pid`."""
        return {file.name[3:]: read(file) for file in self.dir.glob("at-*")}

    def ranks_at(self, place: str) -> list[int]:
        return sorted({int(who.split(".")[0]) for who, at in self.waiting().items() if at == place})

    @contextmanager
    def present(self, place: str) -> Iterator[None]:
        """Register this process as waiting at `place`, which pauses the watchdog and the bar."""
        marker_file = self.open() / f"at-{world.current().rank}.{os.getpid()}"
        marker_file.write_text(place, encoding="utf-8")
        try:
            yield
        finally:
            marker_file.unlink(missing_ok=True)

    @contextmanager
    def turn(self, place: str, gives_up: Callable[[], bool]) -> Iterator[bool]:
        """Wait for the prompt, and yield whether this process got it.

        It does not if another has continued from the same place or quit, or if `gives_up()`.
        """
        rank = world.current().rank
        with ExitStack() as stack:
            while not (self.has_passed(place) or self.has_quit() or gives_up()):
                there, wanted = self.ranks_at(place), read(self.dir / "wanted")
                first = next(
                    (each for each in there if wanted == f"{each} {place}"), min(there or [rank])
                )
                with suppress(locks.LockHeldError):
                    if first == rank:
                        stack.enter_context(locks.holding(self.dir / "prompt.lock", patience=0))
                        break
                time.sleep(POLL_SECONDS)
            else:
                yield False
                return
            deadline = time.monotonic() + 2
            while (self.dir / "bar").exists() and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            yield not (self.has_passed(place) or self.has_quit())

    def hand_over(self, rank: int, place: str) -> None:
        (self.dir / "wanted").write_text(f"{rank} {place}", encoding="utf-8")

    def pass_on(self, place: str) -> None:
        append(self.dir / "passed", f"{place}\n")

    def has_passed(self, place: str) -> bool:
        return place in read(self.dir / "passed").splitlines()

    def quit(self) -> None:
        (self.dir / "quit").touch()

    def has_quit(self) -> bool:
        return (self.dir / "quit").exists()

    def may_draw(self) -> bool:
        """Return whether the progress bar may draw. If not, it clears and calls `stop_drawing`."""
        if not (self.dir / "bar").exists():
            (self.open() / "bar").touch()
        return not self.waiting()

    def stop_drawing(self) -> None:
        (self.dir / "bar").unlink(missing_ok=True)


def _check_private(folder: Path) -> None:
    """Make the folder private or raise, since whoever can write here can run code in the run."""
    facts = folder.lstat()
    if facts.st_uid != os.getuid() or not stat.S_ISDIR(facts.st_mode):
        raise UserError(f"{folder} belongs to another user. Only a run's owner can debug it.")
    if facts.st_mode & 0o077:
        folder.chmod(0o700)
        if folder.stat().st_mode & 0o022:
            raise UserError(f"{folder} cannot be made private, so no debugger will listen there.")
