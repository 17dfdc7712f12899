"""Answers "where am I running?" from torchrun's or SLURM's variables. Imports no torch."""

import functools
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from regkit.registry.errors import UserError


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    node_rank: int = 0
    nodes: int = 1
    launched: bool = False
    """Something else started this process as a rank, so regkit starts no others."""
    address: str | None = None
    port: int | None = None


def _number(env: Mapping[str, str], name: str, default: int = 0) -> int:
    try:
        return int(env.get(name) or default)
    except ValueError:
        raise UserError(f"{name} is '{env[name]}', which is not a whole number.") from None


def first_host(node_list: str) -> str:
    """Return the first host of a SLURM node list: `gpu[03-07,11],cpu1` gives gpu03."""
    first = re.match(r"(?:[^,\[]|\[[^\]]*\])*", node_list)
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", first[0] if first else "")


def tasks_per_node(text: str) -> list[int]:
    """Expand SLURM's task counts: `2(x3),1` gives [2, 2, 2, 1]."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, times in groups for _ in range(int(times or 1))]


def _from_torchrun(env: Mapping[str, str]) -> World:
    rank, size = _number(env, "RANK"), _number(env, "WORLD_SIZE")
    local_size = _number(env, "LOCAL_WORLD_SIZE", size) or 1
    return World(
        rank=rank,
        size=size,
        local_rank=_number(env, "LOCAL_RANK", rank % local_size),
        local_size=local_size,
        node_rank=_number(env, "GROUP_RANK", rank // local_size),
        nodes=_number(env, "GROUP_WORLD_SIZE", max(1, size // local_size)),
        launched=True,
        address=env.get("MASTER_ADDR"),
        port=_number(env, "MASTER_PORT") or None,
    )


def _from_srun(env: Mapping[str, str]) -> World:
    def of_step(name: str, fallback: str) -> str:
        return f"SLURM_STEP_{name}" if f"SLURM_STEP_{name}" in env else f"SLURM_{fallback}"

    size, node = _number(env, of_step("NUM_TASKS", "NTASKS"), 1), _number(env, "SLURM_NODEID")
    nodes = _number(env, of_step("NUM_NODES", "NNODES"), 1)
    counts = tasks_per_node(env.get(of_step("TASKS_PER_NODE", "TASKS_PER_NODE"), ""))
    hosts = env.get(of_step("NODELIST", "JOB_NODELIST")) or env.get("SLURM_NODELIST", "")
    # The same on every task, different between jobs and steps, and below the ephemeral range.
    port = 10_000 + (_number(env, "SLURM_JOB_ID") * 31 + _number(env, "SLURM_STEP_ID")) % 20_000
    return World(
        rank=_number(env, "SLURM_PROCID"),
        size=size,
        local_rank=_number(env, "SLURM_LOCALID"),
        local_size=counts[node] if node < len(counts) else max(1, size // nodes),
        node_rank=node,
        nodes=nodes,
        launched=True,
        address=env.get("MASTER_ADDR")
        or ("127.0.0.1" if nodes == 1 else first_host(hosts) or None),
        port=_number(env, "MASTER_PORT", port),
    )


@functools.cache
def _reads_a_pipe(pid: str) -> bool:
    try:
        return os.readlink(f"/proc/{pid}/fd/0").startswith("pipe:")
    except OSError:
        return False


def _is_batch_step(env: Mapping[str, str]) -> bool:
    """Return whether this is a batch script: no step id or, from SLURM 26.05, -5 in 32 bits."""
    return _number(env, "SLURM_STEP_ID", -5) in (-5, 2**32 - 5)


def started_by_srun(env: Mapping[str, str] = os.environ) -> bool:
    # A batch script has SLURM_PROCID too, and an interactive shell even has a step.
    if "SLURM_PROCID" not in env or _is_batch_step(env):
        return False
    # An srun in that shell hands SLURM_PTY_PORT on to its tasks, but not the terminal.
    return "SLURM_PTY_PORT" not in env or _reads_a_pipe(env.get("SLURM_TASK_PID", "none"))


def _refuse_contradiction(env: Mapping[str, str], found: World, srun: World) -> None:
    """Raise if the rank variables contradict srun, which would make the ranks hang."""
    has_agent = "LOCAL_WORLD_SIZE" in env and "RANK" in env
    if has_agent:
        is_elastic = _number(env, "TORCHELASTIC_MAX_RESTARTS") and found.nodes > 1
        is_rank_a_task = (found.rank, found.size) == (srun.rank, srun.size)
        if srun.size not in (1, found.nodes) and not (is_elastic or is_rank_a_task):
            raise UserError(
                f"srun started {srun.size} tasks, but torchrun in them counts {found.nodes} "
                "node(s). Start one task on each node, and give torchrun that number as --nnodes."
            )
    elif srun.size > 1 or "RANK" not in env:
        for name, own, meaning in (("WORLD_SIZE", srun.size, "tasks"), ("RANK", srun.rank, "rank")):
            if _number(env, name, own) != own:
                raise UserError(
                    f"{name} is {env[name]}, but srun says {meaning}={own}. "
                    f"Unset {name}: regkit reads it from SLURM."
                )


def from_environment(env: Mapping[str, str] = os.environ) -> World:
    if env.get("RANK") and env.get("WORLD_SIZE"):
        found = _from_torchrun(env)
    elif started_by_srun(env):
        found = _from_srun(env)
    else:
        return World()
    if started_by_srun(env):
        _refuse_contradiction(env, found, _from_srun(env))
    if not 0 <= found.rank < found.size:
        raise UserError(f"The environment says this is rank {found.rank} of {found.size}.")
    return found


def current() -> World:
    found = from_environment()
    distributed = sys.modules.get("torch.distributed")
    if not found.launched and distributed and getattr(distributed, "is_initialized", bool)():
        rank, size = distributed.get_rank(), distributed.get_world_size()
        return World(rank, size, local_rank=rank, local_size=size, launched=True)
    return found


def job_id() -> str | None:
    """Return the SLURM job id, as `array_element` in an array.

    The plain id of an array's last element is the array's own, and would mean all its elements.
    """
    array, element = (os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
    return f"{array}_{element}" if array and element else os.environ.get("SLURM_JOB_ID")


WARNING_VARIABLE = "REGKIT_WARNING_SECONDS"


def seconds_of_warning() -> int:
    """Return how long before its time limit SLURM signals a job that regkit submitted, or 0."""
    return _number(os.environ, WARNING_VARIABLE)


def idle_tasks() -> int:
    """Return how many allocated tasks stay idle in a batch script without srun."""
    is_batch_shell = "SLURM_PROCID" in os.environ and _is_batch_step(os.environ)
    return _number(os.environ, "SLURM_NTASKS", 1) - 1 if is_batch_shell else 0


def refuse_copies_by_mpirun() -> None:
    """Raise if mpirun started several copies, since it gives them no address to meet at."""
    # srun sets PMI_SIZE for an interactive shell too.
    is_shell = "SLURM_PTY_PORT" in os.environ and "MPI_LOCALNRANKS" not in os.environ
    for name in ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE"):
        if (copies := _number(os.environ, name, 1)) > 1 and not (is_shell and name == "PMI_SIZE"):
            raise UserError(
                f"Each of mpirun's {copies} copies would train alone, on the same samples. Leave "
                f"out mpirun and add launcher.processes={copies}, or use torchrun or srun. If each "
                f"copy is meant to be a run of its own, start it with: env -u {name}"
            )


def restart_count() -> int:
    names = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    return sum(_number(os.environ, name) for name in names)
