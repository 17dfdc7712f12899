"""Checks an experiment whose job runs on Lightning's Trainer. It imports no Lightning itself."""

import importlib.util
import math
import sys
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from regkit.config.check import is_broken
from regkit.config.component import Component, FromData, nested
from regkit.config.locations import SHIPPED
from regkit.config.problems import Key
from regkit.config.signatures import signature_of
from regkit.config.tree import Tree, names_component, walk
from regkit.kinds.schema import TrainerConfig
from regkit.kinds.timeline import epochs_in
from regkit.registry.names import lookup_key

JOBS = ("lightning", "lightning-evaluate")
PACKAGES = ("lightning.pytorch", "pytorch_lightning")
TRAINER = ("job", "trainer")
LEFT_TO_LIGHTNING: tuple[Key, ...] = (
    *(("trainer", name) for name in ("batch_size", "workers", "log_every", "keep_best")),
    ("data", "sampler"),
)
"""config.yaml leaves these out unless they are set, since regkit's defaults do not apply."""
HOW_IT_RUNS = {
    (*TRAINER, name)
    for name in ("devices", "num_nodes", "logger", "profiler", "enable_progress_bar")
}
"""The Trainer's arguments that, like `launcher`, count as not affecting the result."""
FIXED = {
    *((*TRAINER, e) for e in ("accumulate_grad_batches", "limit_train_batches", "overfit_batches")),
    ("trainer", "micro_batch_size"),
}
"""The keys that a resume cannot change, although they are the job's or the trainer's."""
HOW_IT_LOADS = {"num_workers", "pin_memory", "persistent_workers", "prefetch_factor"}
"""A DataModule's arguments that a resume may change, as it may `trainer.workers`."""
_COUNTERPARTS = {
    "steps": ("max_steps", "max_epochs"),
    "epochs": ("max_steps", "max_epochs"),
    "batch_size": ("accumulate_grad_batches",),
    "micro_batch_size": ("accumulate_grad_batches",),
    "clip_grad_norm": ("gradient_clip_val", "gradient_clip_algorithm"),
    "precision": ("precision",),
    "eval_every": ("val_check_interval", "check_val_every_n_epoch"),
    "log_every": ("log_every_n_steps",),
}
_REFUSED = {
    "exact": "The Trainer's result depends on the number of processes. Set trainer.exact=false.",
    "tokens": "The Trainer counts steps or epochs. Give one of those.",
    "activation_checkpointing": "Call torch's checkpoint in the module's forward.",
    "batch_tokens": "Give the module's loader a batch sampler instead.",
    "compile_blocks": "Set trainer.compile, or compile the blocks in the module's configure_model.",
    "strategy": "Remove it. Lightning's own strategies go into job.trainer.strategy.",
    "scheduler_interval": "The `interval` in configure_optimizers decides that. Remove it.",
}
_SHARDED = ("fsdp", "deepspeed", "modelparallel", "xla")


def runs_on_lightning(job: Any) -> bool:
    """Return whether a job, as a `Component` or a config.yaml node, runs on Lightning's Trainer."""
    if isinstance(job, Component):
        return hasattr(job.factory, "runs_on_lightning")
    return _name(job) in map(lookup_key, JOBS)


def _name(node: Any) -> str:
    return lookup_key(str(node.get("_name_") if isinstance(node, dict) else node))


def _is_set(tree: Tree, key: Key) -> bool:
    is_written = isinstance(parent := tree.get(key[:-1]), dict) and key[-1] in parent
    is_shipped = tree.origin(key).folder == SHIPPED / "conf" and key[0] == "data"
    return is_written and not is_shipped


def prepare(tree: Tree) -> None:
    """Have `job.trainer` checked as the Trainer's arguments, and start a rank for each device."""
    if not runs_on_lightning(tree.get(("job",))) or (job := tree.open_node(("job",))) is None:
        return
    installed = (each for each in PACKAGES if importlib.util.find_spec(each.partition(".")[0]))
    if (package := next(installed, None)) is None:
        tree.report(("job",), "It needs the extra `lightning`: pip install '.[lightning]'")
        return
    node = job["trainer"] = job.get("trainer") or {}
    if not isinstance(node, dict):
        tree.report(TRAINER, "Give the Trainer's arguments, such as {max_epochs: 4}.")
        return
    node |= {"_partial_": True} | (
        {} if names_component(node) else {"_name_": f"{package}:Trainer"}
    )
    is_local = _name(tree.get(("launcher",))) == "local"
    if is_local and (count := _count(node.get("devices"))) > 1:
        (tree.open_node(("launcher",)) or {}).setdefault("processes", count)


def _count(devices: Any) -> int:
    if isinstance(devices, str) and "," in devices:
        return len(list(filter(str.strip, devices.split(","))))
    return len(devices) if isinstance(devices, list) else int(str(devices).isdecimal() and devices)


def leave_out_unset(plain: dict[str, Any], tree: Tree) -> None:
    for key in LEFT_TO_LIGHTNING if runs_on_lightning(plain["job"]) else ():
        if not _is_set(tree, key):
            plain[str(key[0])].pop(key[1], None)


def take_unset(config: dict[str, Any], stored: dict[str, Any]) -> None:
    """Fill in the keys that a config leaves to Lightning, if the stored one has their defaults."""
    defaults = vars(TrainerConfig()) | {"sampler": {"_name_": "shuffle"}}
    for section, name in LEFT_TO_LIGHTNING if runs_on_lightning(config["job"]) else ():
        if stored[str(section)].get(name) == defaults[str(name)]:
            config[str(section)].setdefault(name, defaults[str(name)])


def sets_batches(parts: dict[str, Any], tree: Tree) -> bool:
    """Return whether regkit's keys decide the size of a batch, and not a loader."""
    train = getattr(parts["data"], "arguments", {}).get("train")
    has_loader = train is None or getattr(train, "name", None) == "lightning-data"
    is_cut = tree.get(("trainer", "micro_batch_size")) is not None
    return is_cut or not has_loader or _is_set(tree, ("trainer", "batch_size"))


def given_to_trainer(job: Component) -> dict[str, Any]:
    """Return the arguments in `job.trainer` that differ from the Trainer's defaults."""
    if not isinstance(trainer := job.arguments.get("trainer"), Component):
        return {}
    defaults = signature_of(trainer.factory).arguments
    return {
        name: value
        for name, value in trainer.arguments.items()
        if value is not None
        if name not in defaults or repr(value) != repr(defaults[name].default)
    }


def _length_of(config: dict[str, Any]) -> tuple[float, float]:
    """Return a config's limits on the epochs and on the steps, which may be infinite."""
    ours, theirs = config["trainer"], config["job"].get("trainer") or {}
    limits = [ours[unit] or theirs.get(f"max_{unit}") for unit in ("epochs", "steps")]
    epochs, steps = (math.inf if each in (None, -1) else each for each in limits)
    return epochs, steps


def planned_steps(old: dict[str, Any], new: dict[str, Any], total: int) -> int:
    """Estimate the new step count from the old config's `total`. Only the loaders know it."""
    pairs = [(a, b) for a, b in zip(_length_of(old), _length_of(new), strict=True) if a != b]
    if any(before < after for before, after in pairs):
        return total + 1
    return min([total, *(math.ceil(total * b / a) for a, b in pairs if a < math.inf)])


def find_problems(
    parts: dict[str, Any], tree: Tree, counts: list[int]
) -> Iterator[tuple[Key, str]]:
    """Yield a Lightning job's problems. `counts` are the launcher's possible process counts."""
    job = parts["job"]
    if is_broken([job, parts["trainer"], parts["data"]]):
        return
    ours, data, theirs = parts["trainer"].arguments, parts["data"].arguments, given_to_trainer(job)
    defaults = vars(TrainerConfig())
    changed = {name for name, value in ours.items() if value != defaults[name]}
    changed |= {str(key[1]) for key in LEFT_TO_LIGHTNING[:-1] if _is_set(tree, key)}
    changed -= {"scheduler_interval"} if ours["scheduler_interval"] == "step" else set()
    for name in changed & _REFUSED.keys():
        yield ("trainer", name), f"The job '{job.name}' cannot honour this. {_REFUSED[name]}"
    for name in changed & _COUNTERPARTS.keys():
        for other in theirs.keys() & _COUNTERPARTS[name]:
            yield (*TRAINER, other), f"trainer.{name} sets this too. Keep one of them."
    every = ours["eval_every"]
    if isinstance(every, str) and isinstance(epochs := epochs_in(every), Fraction) and epochs > 1:
        yield ("trainer", "eval_every"), "The Trainer takes whole epochs, or a part of one."
    has_length = changed & {"steps", "epochs"} or any(
        name in theirs for name in ("max_epochs", "max_steps", "max_time", "fast_dev_run")
    )
    if not has_length and getattr(job.factory, "takes_steps", True):
        yield (
            (*TRAINER, "max_epochs"),
            "Say how long to train: job.trainer.max_epochs or max_steps.",
        )
    if (ours["epochs"] or 0) % 1 and not (data["train"] and sets_batches(parts, tree)):
        yield ("trainer", "epochs"), "The Trainer takes whole epochs. Give trainer.steps."
    if job.arguments["datamodule"] is not None:
        for split in (each for each in ("train", "val", "test") if data[each] is not None):
            yield ("data", split), "job.datamodule has the loaders. Keep one of the two."
    for wanted in (each for each in nested(parts) if isinstance(each, FromData)):
        if wanted.source.startswith("trainer.") and not (data["train"] and "batch_size" in changed):
            fix = "Use self.trainer.estimated_stepping_batches in configure_optimizers."
            yield wanted.key, f"The loaders decide {wanted.source}. {fix}"
    yield from _check_devices(theirs, ours, counts)
    yield from _check_model(parts["model"], tree)


def _check_devices(
    theirs: dict[str, Any], ours: dict[str, Any], counts: list[int]
) -> Iterator[tuple[Key, str]]:
    devices, nodes = theirs.get("devices"), theirs.get("num_nodes", 1)
    wanted = max(1, _count(devices)) * nodes
    if wanted > 1 and any(n != wanted and (_count(devices) > 1 or n % nodes) for n in counts):
        key = "devices" if _count(devices) > 1 else "num_nodes"
        cause = f"That is {wanted} processes, and the launcher starts {counts[-1]}."
        fix = f"Set it to 1, so that the launcher decides, or have that start {wanted}, "
        fix += f"as with launcher.processes={wanted}."
        yield (*TRAINER, key), f"{cause} {fix}"
    listed = str(devices).strip("[]").replace(" ", "").rstrip(",")
    is_list = isinstance(devices, list) or "," in str(devices)
    if is_list and listed != ",".join(map(str, range(_count(devices)))):
        fix = f"Give their number, and set CUDA_VISIBLE_DEVICES={listed}."
        yield (*TRAINER, "devices"), f"regkit gives each process its GPU. {fix}"
    strategy, accelerator = theirs.get("strategy"), theirs.get("accelerator")
    bases = getattr(getattr(strategy, "factory", None), "__mro__", ())
    names = " ".join([*(each.__name__ for each in bases), str(strategy) * (not bases)]).lower()
    if any(name in names for name in _SHARDED) or accelerator == "tpu" or ours["device"] == "xla":
        cause = (
            "regkit's checkpoints cannot hold the state of Lightning's sharded and XLA strategies."
        )
        yield (*TRAINER, "strategy"), f"{cause} Use ddp, or port the module to a task."
    if ours["device"] != "auto" and _device_for(accelerator) not in (None, ours["device"]):
        yield (*TRAINER, "accelerator"), "trainer.device sets this too. Keep one of them."


def implied_device(job: Component) -> str | None:
    """Return the `trainer.device` that the Trainer's `accelerator` asks for."""
    return _device_for(given_to_trainer(job).get("accelerator")) if runs_on_lightning(job) else None


def _device_for(accelerator: Any) -> str | None:
    if accelerator == "gpu":
        return "mps" if sys.platform == "darwin" else "cuda"
    return accelerator if accelerator in ("cpu", "cuda", "mps") else None


def _check_model(model: Any, tree: Tree) -> Iterator[tuple[Key, str]]:
    kind = getattr(model, "factory", None)
    if isinstance(kind, type) and all(each.__name__ != "LightningModule" for each in kind.__mro__):
        yield ("model",), f"The job takes a LightningModule, and {kind.__name__} is not one."
    for key, value in walk(tree.get(TRAINER), TRAINER):
        name = value.get("_target_") or value.get("_name_") if names_component(value) else ""
        if str(name).endswith("OnExceptionCheckpoint"):
            yield key, "It would have Lightning resume the run too. Remove it: regkit does that."
