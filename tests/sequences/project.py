"""A user's project folder: runs commands in it, and checks what has to hold after each."""

import contextlib
import hashlib
import json
import re
import shutil
import signal
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote

from safetensors.torch import load_file
from support import FIXTURES, spawn, spawn_script

HERE = Path(__file__).parent
KILLED = 128 + signal.SIGKILL
FIRST_LENGTH, EVALUATE_EVERY = 8, 4
# All made up. Each `canary` is searched for by itself, which finds it however the rest is escaped.
SECRETS = {
    "PGPASSWORD": "canary01/p@ss w:rd+canary02",
    "STORAGE_TOKEN": "canary03-canary04",
    "WAREHOUSE": "canary05&é %canary06",
    "VISITOR": "canary07",
    "MIRROR": f"https://me:{quote('canary08/@', safe='')}@mirror.invalid/data?sig=canary09",
}
_CANARY = re.compile(rb".{0,60}canary\d\d")


@dataclass(frozen=True)
class Fault:
    kind: str
    """One of with_fault.py's, or `exception`."""
    phase: str
    moment: int
    """The number of the phase's writes that come first or, for an exception, the step."""

    @property
    def family(self):
        if self.kind == "exception":
            return self.kind
        return "kill" if self.kind.startswith("kill") else "full disk"


@dataclass(frozen=True)
class Recipe:
    """What decides a run's result, apart from its length."""

    overrides: tuple[str, ...]
    parent: "Recipe | None" = None
    step: int = 0
    """Of the parent's checkpoint."""


@dataclass
class Run:
    """What the user knows of a run, a fork or a sweep's point."""

    folder: Path
    recipe: Recipe
    nan_at: int | None
    finished_on: set[int] = field(default_factory=set)
    had_checkpoint: bool = False
    is_export_damaged: bool = False

    @property
    def record(self):
        file = self.folder / "run.json"
        return json.loads(file.read_bytes()) if file.exists() else {}

    @property
    def is_finished(self):
        return self.record.get("status") == "finished"

    @property
    def checkpoints(self):
        found = sorted(self.folder.glob("checkpoints/step-*"))
        return {int(folder.name.removeprefix("step-")): folder for folder in found}

    def diverges_by(self, length):
        return self.nan_at is not None and self.nan_at <= length


def is_finite(checkpoint):
    """Return whether it is whole and its weights are finite, without asking regkit."""
    for name, checksum in json.loads((checkpoint / "checksums.json").read_bytes()).items():
        if hashlib.sha256((checkpoint / name).read_bytes()).hexdigest() != checksum:
            return False
    weights = load_file(checkpoint / "model.safetensors")
    return all(tensor.isfinite().all() for tensor in weights.values())


def result_of(folder):
    record = json.loads((folder / "run.json").read_bytes())
    result = {name: record.get(name) for name in ("step", "summary", "best")}
    result["metrics"] = (folder / "metrics.jsonl").read_text()
    with contextlib.suppress(FileNotFoundError):
        result["weights"] = (folder / "model.safetensors").read_bytes()
    return result


def _set_up(folder):
    folder.mkdir(parents=True)
    sources = HERE / "exp.yaml", HERE / "troubles.py", FIXTURES / "parts.py"
    return [Path(shutil.copy(source, folder)) for source in sources]


class Twins:
    """Unbroken runs with all their checkpoints. Each is made once, for all sequences."""

    def __init__(self, folder):
        _set_up(folder)
        self.folder, self.made = folder, {}

    def _made_by(self, *arguments, suffix=""):
        if arguments not in self.made:
            out = self.folder / f"{len(self.made)}{suffix}"
            with contextlib.chdir(self.folder):
                spawn(*arguments, "--out", out, variables=SECRETS).finish()
            self.made[arguments] = out
        return self.made[arguments]

    def run(self, recipe, length):
        overrides = *recipe.overrides, f"trainer.steps={length}"
        if not recipe.parent:
            return self._made_by("run", "exp.yaml", *overrides, "trainer.keep_last=99")
        parent = self.run(recipe.parent, length_for(recipe.step, recipe.parent))
        return self._made_by("fork", parent, *overrides, "--step", recipe.step)

    def predictions(self, recipe, length):
        return self._made_by("predict", self.run(recipe, length), suffix=".csv").read_bytes()


def length_for(step, recipe):
    """Return the shortest length that reaches `step`. Every run ends on an evaluation."""
    step = max(step, recipe.step + 1, FIRST_LENGTH)
    return step + -step % EVALUATE_EVERY


@dataclass(frozen=True)
class Outcome:
    status: int
    output: str
    fault: Fault | None = None
    """If it was dealt."""


class Project:
    def __init__(self, folder, twins, tally):
        self.folder, self.twins, self.tally = folder, twins, tally
        self.users_files = {file: file.read_bytes() for file in _set_up(folder)}
        self.runs, self.history = [], []

    def add_users_file(self, file, content=b"The user's own.\n"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        self.users_files[file] = content
        self.history.append(f"The user writes {file.relative_to(self.folder)}.")

    def add_users_folder(self, folder, original):
        for file in filter(Path.is_file, shutil.copytree(original, folder).rglob("*")):
            self.users_files[file] = file.read_bytes()
        self.history.append(f"The user copies a run to {folder.relative_to(self.folder)}.")

    def regkit(self, arguments, fault=None, record="exp.yaml"):
        """Run a command to its end. Until `record` exists, it is creating its folder."""
        arguments = [str(each).removeprefix(f"{self.folder}/") for each in arguments]
        variables = SECRETS | {"REGKIT_CACHE": self.folder / "cache"}
        with contextlib.chdir(self.folder):
            if fault and fault.family != "exception":
                aim = fault.kind, fault.phase, fault.moment, record
                process = spawn_script(
                    HERE / "with_fault.py", *aim, *arguments, variables=variables
                )
            else:
                variables |= {"OUTAGE_AT": fault.moment} if fault else {}
                process = spawn(*arguments, variables=variables)
        status, output = process.poll(120), process.output
        told = re.sub(
            r"(?m)^(step \d|(Warning: )?Connecting|  (train|val)/|Parameters).*\n", "", output
        )
        self.history.append(f"$ regkit {' '.join(arguments)}  # {fault or 'no fault'}")
        self.history.append(f"{told}[exit status {status}]")
        assert status is not None, "It hangs."
        self.tally[f"command: {arguments[0]}"] += 1
        return Outcome(status, output, fault and self._as_dealt(fault, arguments[0], output))

    def _as_dealt(self, fault, command, output):
        if fault.family == "exception":
            files = self.folder.glob("*/[0-9]/logs/output.log")  # a sweep's points print there
            was_raised = "The database is down" in output or any(
                f"is down at step {fault.moment}:" in file.read_text() for file in files
            )
            phase = "a step" if was_raised else None
        else:
            phase = (found := re.search(r"The fault landed in (\w+)", output)) and found[1]
        if not phase:
            self.tally["fault: came too late"] += 1
            return None
        if command == "predict":
            phase = "a prediction"
        elif phase == "creation":
            phase = f"a {command}'s creation"
        self.tally[f"fault: {fault.family} in {phase}"] += 1
        return replace(fault, phase=phase)

    def check(self):
        self.check_users_files()
        self.check_secrets()
        self.check_checkpoints()
        self.check_results()

    def check_users_files(self):
        for file, content in self.users_files.items():
            assert file.is_file(), f"The user's {file} is gone."
            assert file.read_bytes() == content, f"The user's {file} has changed."

    def check_secrets(self):
        for file in filter(Path.is_file, self.folder.rglob("*")):
            if b"canary" in (content := file.read_bytes()):
                found = _CANARY.search(content)
                assert not found, f"{file} holds a secret: {found[0]}"

    def check_checkpoints(self):
        for run in self.runs:
            # The first checkpoint comes before any NaN, so a run that has any has had a finite one.
            run.had_checkpoint |= bool(run.record and run.checkpoints)
            finite = {step for step, folder in run.checkpoints.items() if is_finite(folder)}
            assert finite or not run.had_checkpoint, f"{run.folder} has no finite checkpoint left."
            assert run.finished_on <= finite, f"{run.folder} has lost a checkpoint it finished on."
            if run.is_finished and run.record["step"] in finite:
                run.finished_on.add(run.record["step"])

    def check_results(self):
        for run in (each for each in self.runs if each.is_finished):
            result = result_of(run.folder)
            assert not run.diverges_by(result["step"]), f"{run.folder} has finished with NaN."
            expected = result_of(self.twins.run(run.recipe, result["step"]))
            names = expected.keys() - ({"weights"} if run.is_export_damaged else set())
            differing = sorted(name for name in names if result.get(name) != expected[name])
            assert not differing, f"{run.folder} differs from its unbroken twin in {differing}."
