"""The launcher that submits a run to SLURM."""

import hashlib
import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, NonNegativeInt, PositiveInt

from regkit import Run
from regkit.config.secrets import conceal, filled_in
from regkit.launchers.requeue import MAX_REQUEUES
from regkit.registry.errors import UserError
from regkit.runs import slurm_jobs
from regkit.runs.creation import file_name
from regkit.runs.durable import checksum_of, replace_file
from regkit.runs.own_files import free_name
from regkit.runs.run_json import RunJson
from regkit.runtime.world import WARNING_VARIABLE

Value = str | int | bool | None
_ON_COMMAND_LINE = "# On the command line of sbatch: "


def duration(time: timedelta) -> str:
    minutes, seconds = divmod(math.ceil(time.total_seconds()), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{f'{days}-' if days else ''}{hours:02}:{minutes:02}:{seconds:02}"


def ranges(numbers: Iterable[int]) -> str:
    """Format numbers as SLURM ranges: [0, 1, 2, 5] gives 0-2,5."""
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def file_pattern(folder: Path) -> str:
    """Escape a folder's name for an option in which SLURM replaces %j and the like."""
    if re.search(r"[\\\n\r]", str(folder)):
        raise UserError(
            f"SLURM cannot write a log below {str(folder)!r}, which has a backslash or a line "
            "break in its name. Choose another --out."
        )
    return str(folder).replace("%", "%%")


def check_value(name: str, value: Value) -> None:
    if re.search(r"[\n\r\0]", str(value)):
        raise ValueError(f"{name} has a line break, which an #SBATCH line cannot hold.")
    if conceal(str(value)) != str(value):
        raise ValueError(f"{name} holds a secret, and the script is kept in the run folder.")


def directives(options: Mapping[str, Value]) -> list[str]:
    """Return the #SBATCH lines. True is a flag, and None and False are left out.

    An option that holds a variable's value goes on sbatch's command line, not into the script.
    """
    lines = []
    for name, value in options.items():
        if (hidden := conceal(str(value), with_watched=True)) != str(value):
            lines.append(f"{_ON_COMMAND_LINE}--{name}={hidden}")
        elif value is not None and value is not False:
            lines.append(f"#SBATCH --{name}" + ("" if value is True else f"={_quoted(str(value))}"))
    return lines


def _quoted(text: str) -> str:
    if re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        return text
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'


def without_secrets(shell_line: str) -> str:
    """Replace secrets in a shell line by their variables, which the job inherits."""
    line, variable = conceal(shell_line, with_watched=True), re.compile(r"\$\{oc\.env:(\w+)\}")
    if whole := variable.fullmatch(line):
        return f'eval "${whole[1]}"'

    def expanded(piece: re.Match[str]) -> str:
        is_literal = piece[0].startswith("'")
        return variable.sub("'\"${\\1}\"'" if is_literal else r"${\1}", piece[0])

    return re.sub(rf"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|{variable.pattern}""", expanded, line)


SCRIPT, _NUMBERED_SCRIPT = "job.sbatch", "job-{number}.sbatch"
_KEY_FOR = {
    "nodes": "nodes",
    "ntasks-per-node": "tasks_per_node",
    "gpus-per-node": "gpus_per_node",
    "cpus-per-task": "cpus_per_task",
    "mem": "memory",
    "time": "time",
    "partition": "partition",
    "account": "account",
    "qos": "qos",
}
_WITHHELD = re.compile(
    # What describes the job, the world or the process that this one is submitted from,
    r"(SLURM|SRUN)_(?!CONF$|CONF_SERVER$|CLUSTERS$|JWT$).*"
    r"|MASTER_(ADDR|PORT)|REGKIT_(ATTEMPT|CORES|NO_REQUEUE|WARNING_SECONDS)|WANDB_SERVICE"
    # and defaults of sbatch's that would make it another kind of job.
    r"|SBATCH_(ARRAY_INX|EXPORT|(NO_)?REQUEUE|WAIT)"
)
_OTHER_VARIABLES = {"SBATCH_TIME": "SBATCH_TIMELIMIT", "SBATCH_MEM": "SBATCH_MEM_PER_NODE"}


def _spelled(option: str) -> str:
    return option.lstrip("-").replace("_", "-")


def _typed_gpus(text: str) -> str:
    if not re.fullmatch(r"([\w.-]+:)?[1-9]\d*", text):
        raise ValueError("It needs a count, such as 4, or a100:4")
    return text


def _gpu_count(gpus_per_node: int | str | None, options: dict[str, Any]) -> int:
    """Return the GPUs per node, also if they are asked for as a gres: gpu, gpu:4 or gpu:a100:4."""
    if gpus_per_node:
        return int(str(gpus_per_node).rpartition(":")[2])
    gres = next((value for key, value in options.items() if _spelled(key) == "gres"), "")
    asked = [each.split(":") for each in str(gres).split(",")]
    return sum(int(each[-1]) if each[-1].isdecimal() else 1 for each in asked if each[0] == "gpu")


@dataclass
class Slurm:
    """Writes job.sbatch into the run folder and submits it, with one srun task for each rank.

    `tasks_per_node` is by default one for each GPU of `gpus_per_node` (4, or `a100:4`) or of
    `options.gres`, and `cpus_per_task` one for each thread and loader worker. `memory` is for a
    node, as in 64G. `setup` holds shell lines that run first. `options` holds any other sbatch
    option, with `true` for a flag and `null` to remove a default. `warning` is how long before the
    time limit the run saves and is requeued: two minutes, or a quarter of a shorter `time`.
    `max_requeues: 0` turns requeueing off.
    """

    nodes: PositiveInt = 1
    tasks_per_node: PositiveInt | None = None
    gpus_per_node: PositiveInt | Annotated[str, AfterValidator(_typed_gpus)] | None = None
    cpus_per_task: PositiveInt | None = None
    memory: str | int | None = None
    time: timedelta | None = None
    partition: str | None = None
    account: str | int | None = None
    qos: str | None = None
    setup: list[str] | str = field(default_factory=list)
    options: dict[str, str | int | bool | None] = field(default_factory=dict)
    max_requeues: NonNegativeInt = MAX_REQUEUES
    warning: timedelta | None = None

    submits_to_slurm = True

    @staticmethod
    def check_arguments(
        tasks_per_node: Any,
        memory: Any,
        time: Any,
        warning: Any,
        options: Any,
        partition: Any,
        account: Any,
        qos: Any,
    ) -> None:
        if memory is not None and not re.fullmatch(r"0|\d+[KMGT]B?", str(memory), re.IGNORECASE):
            raise ValueError(f"memory is {memory}. Give a whole number and a unit, such as 64G.")
        if time is not None and not time:
            raise ValueError("To SLURM a time of 0 means no limit. Use time=null for its default.")
        if warning and warning >= min(time or timedelta.max, timedelta(seconds=65536)):
            raise ValueError("warning has to be shorter than time, and than 18 hours.")
        for key, value in {"partition": partition, "account": account, "qos": qos}.items():
            check_value(key, value)
        for key, value in options.items():
            name = _spelled(key)
            check_value(f"options.{key}", value)
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise ValueError(f"options.{key}: give sbatch's long name, such as constraint.")
            if name in _KEY_FOR and value not in (None, False):
                raise ValueError(f"options.{key} has a key of its own: launcher.{_KEY_FOR[name]}.")
            if name in ("array", "wrap", "wait", "test-only"):
                raise ValueError(f"options.{key}: see regkit sweep, --wait and --dry-run instead.")
        own = {_spelled(key): value for key, value in options.items()}
        has_tasks = tasks_per_node or own.get("ntasks") or own.get("ntasks-per-gpu")
        if str(own.get("gpus") or 1).rpartition(":")[2] != "1" and not has_tasks:
            raise ValueError(
                "options.gpus would leave all but one GPU of a node idle. "
                "Use launcher.gpus_per_node, or add options.ntasks-per-gpu=1, which gets "
                "--gpu-bind=none so that the GPUs see each other."
            )

    @staticmethod
    def planned_processes(
        nodes: int, tasks_per_node: int | None, gpus_per_node: Any, options: dict[str, Any]
    ) -> int | None:
        if {"ntasks", "ntasks-per-gpu", "nodes", "ntasks-per-node"} & set(map(_spelled, options)):
            return None
        return nodes * (tasks_per_node or _gpu_count(gpus_per_node, options) or 1)

    def preview_launch(self, run: Run) -> str:
        return self._script(run)

    def script_for_study(self, run: Run, stage: str) -> str:
        """Return the script of an array whose elements each find their run, in a list of work."""
        return self._script(run, stage=stage)

    def _script(self, run: Run, array: str | None = None, stage: str | None = None) -> str:
        """Return the batch script. With `array`, element N runs the sibling of `run` named N."""
        folder, log = run.dir.parent if array else run.dir, run.output_file.relative_to(run.dir)
        warning = self.warning
        if warning is None:
            warning = min(timedelta(minutes=2), (self.time or timedelta.max) / 4)
        own = {_spelled(option): value for option, value in self.options.items()}
        tasks = self.tasks_per_node or _gpu_count(self.gpus_per_node, own) or 1
        trainer = run.config["trainer"]
        threads, workers = trainer.get("threads") or 1, trainer.get("workers") or 0
        has_cores = {"cpus-per-task", "cpus-per-gpu"} & own.keys() or own.get("exclusive")
        needed = threads + workers
        cpus = self.cpus_per_task or (needed if needed > 1 and not has_cores else None)
        per_gpu = own.get("ntasks-per-gpu")  # with which SLURM 22.05 gives cores to one task only
        # By default these hide the other GPUs from a task, and NCCL then cannot reach them.
        is_bound = per_gpu or own.get("gpus-per-task")
        options: dict[str, Value] = {
            "job-name": file_name(stage or run.config["name"]),
            **{option: getattr(self, key) for option, key in _KEY_FOR.items()},
            "ntasks-per-node": self.tasks_per_node
            if {"ntasks", "ntasks-per-gpu"} & own.keys()
            else tasks,
            "cpus-per-task": None if per_gpu else cpus,
            "cpus-per-gpu": cpus * int(per_gpu) if per_gpu and cpus else None,
            "gpu-bind": "none" if is_bound else None,
            "time": duration(self.time) if self.time else None,
            "array": array,
            "signal": f"USR1@{int(warning.total_seconds())}",
            "requeue" if self.max_requeues else "no-requeue": True,
            "output": None if stage else f"{file_pattern(folder)}{'/%a' if array else ''}/{log}",
            "open-mode": "append",
        }
        lines = ["#!/bin/bash", *directives(options | own), ""]
        if setup := [self.setup] if isinstance(self.setup, str) else self.setup:
            lines += ["set -e", """trap 'echo "A set-up line failed: $BASH_COMMAND" >&2' ERR"""]
            lines += [*map(without_secrets, setup), ""]
        srun = "exec srun --export=ALL --kill-on-bad-exit=1"
        if cpus and "cpus-per-task" not in own:
            count = cpus if per_gpu else "$SLURM_CPUS_PER_TASK"
            usual = count if self.cpus_per_task else threads
            lines += [f"export OMP_NUM_THREADS=${{OMP_NUM_THREADS:-{usual}}}"]
            # SLURM 22.05 does not pass it on, and later ones may find two variables at odds.
            srun += f' --cpus-per-task="{count}"'
        if "signal" not in own:
            lines += [f"export {WARNING_VARIABLE}={int(warning.total_seconds())}"]
        command = shlex.join([*run.command[:-1], str(folder)])
        command += "/$SLURM_ARRAY_TASK_ID" if array else ""
        if stage:
            program = shlex.join([*run.command[:-2], "regkit.studies.point"])
            lines += [f'run=$({program} --find "$1" "$SLURM_ARRAY_TASK_ID" 3>&1 >&2) || exit']
            lines += ['[ -n "$run" ] || exit 0', f'exec >> "$run/{log}" 2>&1']
            command = f'{program} --rank "$run"'
        lines += ["export PYTHONUNBUFFERED=1", f"{srun} \\"]
        return "\n".join([*lines, f"    {command}", ""])

    def launch(self, run: Run) -> str:
        script, file = self._script(run), run.dir / SCRIPT
        written = RunJson(run.dir).add_script(hashlib.sha256(os.fsencode(script)).hexdigest())
        if file.exists() and checksum_of(file) not in written:  # the user's, or edited
            file = free_name(file, _NUMBERED_SCRIPT)
        return submit(script, file)

    def launch_array(self, runs: Sequence[Run], at_a_time: int | None) -> list[str]:
        folder = runs[0].dir.parent
        last = max(int(run.dir.name) for run in runs)
        array = ranges(int(run.dir.name) for run in runs)
        array += f"%{at_a_time}" if at_a_time else ""
        script = self._script(runs[0], array)
        file = free_name(folder / SCRIPT, _NUMBERED_SCRIPT)
        try:
            number, semicolon, cluster = submit(script, file).partition(";")
        except slurm_jobs.SlurmError as error:
            if "Invalid job array specification" not in str(error):
                raise
            raise slurm_jobs.SlurmError(
                f"{error}\nThe sweep needs a MaxArraySize of {last + 1}: see `scontrol show "
                "config`. Cut it into smaller sweeps, or search it with --trials."
            ) from None
        return [f"{number}_{run.dir.name}{semicolon}{cluster}" for run in runs]


def submit(script: str, file: Path, more: Sequence[str] = (), arguments: Sequence[str] = ()) -> str:
    """Write and submit a script, and return the job id. `more` are further options for sbatch."""
    replace_file(file, os.fsencode(script))
    # SBATCH_TIMELIMIT and similar variables would win over the script.
    stated = {
        "SBATCH_" + name.upper().replace("-", "_")
        for name in re.findall(r"(?m)^#SBATCH --([\w-]+)", script)
    }
    stated |= {other for name, other in _OTHER_VARIABLES.items() if name in stated}
    passed_on = (name for name in os.environ.keys() - stated if not _WITHHELD.fullmatch(name))
    environment = {name: os.environ[name] for name in passed_on}
    options = map(filled_in, re.findall(rf"(?m)^{_ON_COMMAND_LINE}(.*)", script))
    command = "sbatch", "--parsable", *options, *more, str(file), *arguments
    answer = slurm_jobs.call(*command, environment=environment)
    found = re.findall(r"(?m)^\d+(?:;\S+)?$", answer)
    if not found:
        raise slurm_jobs.SlurmError(f"sbatch gave no job id. It said: {answer.strip()}")
    return str(found[-1])
