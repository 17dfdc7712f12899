"""Everything that a checkpoint holds, gathered from the parts and handed back to them."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from regkit.debug.hashing import fingerprint_without_shards
from regkit.engine import optimizer_restore
from regkit.engine.holdings import has_methods
from regkit.engine.means import WeightedMeans
from regkit.engine.schedulers import is_optimizer, is_scheduler, watches_metric
from regkit.kinds.timeline import Timeline
from regkit.registry.errors import UserError
from regkit.runs import checkpoints
from regkit.runtime import collectives, devices, world
from regkit.weights.modules import load_state, load_weights, pack_weights, saved_buffers
from regkit.weights.packing import Packed, name_for, pack, placed_again, read_parts
from regkit.weights.shards import cut_like, first_dtensor, is_dtensor, whole

_log = logging.getLogger(__name__)


def _state_of(name: str, part: Any) -> Any:
    if isinstance(part, nn.Module) and type(part).state_dict is nn.Module.state_dict:
        return part.state_dict(keep_vars=True)  # which shows what DeepSpeed has sharded
    if has_methods(part, "state_dict", "load_state_dict"):
        return part.state_dict()
    if isinstance(part, torch.Generator):
        return part.get_state()
    if isinstance(part, dict | list | Tensor):
        return part
    raise UserError(
        f"state['{name}'] is a {type(part).__name__}, which cannot be restored in place. Give it "
        "state_dict and load_state_dict, or put the value in a dict."
    )


def _load_into(name: str, part: Any, saved: Any) -> None:
    if isinstance(part, nn.Module) and type(part).load_state_dict is nn.Module.load_state_dict:
        load_state(part, saved, f"The checkpoint's {name}")
        return
    saved = placed_again(saved, devices.current())
    if has_methods(part, "load_state_dict"):
        part.load_state_dict(saved)
    elif isinstance(part, torch.Generator):
        part.set_state(saved)
    elif isinstance(part, Tensor):
        part.detach().copy_(saved)
    else:
        part.clear()
        part.update(saved) if isinstance(part, dict) else part.extend(saved)


def _sharded_like_parameters(part: Any, saved: Any) -> Any:
    """Under FSDP, an optimizer's state is cut as its parameters are."""
    parameters = [p for group in getattr(part, "param_groups", ()) for p in group["params"]]
    for index, state in saved["state"].items() if any(map(is_dtensor, parameters)) else ():
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = cut_like(parameters[index], value) if value.ndim else value.clone()
    return saved


def restore_task(parts: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Of these parts, all that a forward pass may read besides the model's weights."""
    for name, part in parts.items():
        is_read = isinstance(part, nn.Module) or name.startswith(("task ", "task.", "(implicit)"))
        if is_read and name in saved:
            _load_into(name, part, saved[name])


class TrainState:
    def __init__(
        self,
        model: Any,
        required: Mapping[str, Any],
        optional: Mapping[str, Any],
        means: WeightedMeans,
        is_sharded: bool,
        timeline: Timeline,
    ) -> None:
        """`optional` are the parts, such as hooks, that a resume may have added."""
        self.model, self.means, self.optional = model, means, optional
        self.is_sharded, self.timeline = is_sharded, timeline
        self._has_warned = world.current().rank > 0
        named = {**required, **optional}
        first_names = {id(part): name for name, part in reversed(named.items())}
        self.parts = {name: part for name, part in named.items() if first_names[id(part)] == name}
        self.as_built = {
            name: optimizer_restore.as_built(part)
            for name, part in self.parts.items()
            if is_optimizer(part) or is_scheduler(part)
        }

    def check_can_be_saved(self) -> None:
        """State that cannot be saved is better found now than at the first checkpoint."""
        for name, part in self.parts.items():
            packed = pack_weights(part) if part is self.model else pack(_state_of(name, part), name)
            packed.check_can_be_written(name)

    def capture(self, in_shards: bool) -> dict[str, Packed]:
        """The files of a checkpoint, on the ranks that write. Every rank has to call this."""
        ranks = self._per_rank_state()
        if self.means.is_exact and not self._has_warned and (names := _held_per_rank(ranks)):
            self._has_warned = True
            _log.warning(
                f"The ranks hold different state in {names}. Whatever uses that state depends "
                "on the number of processes, despite trainer.exact."
            )
        if world.current().rank and not (self.is_sharded or in_shards):
            return {}
        return self.files(ranks, in_shards)

    def files(self, ranks: list[dict[str, Any]], in_shards: bool) -> dict[str, Packed]:
        parts = {n: _state_of(n, part) for n, part in self.parts.items() if part is not self.model}
        state = {
            "parts": parts,
            "as_built": self.as_built,
            "ranks": ranks,
            "total_steps": self.timeline.total_steps,
        }
        files = {checkpoints.STATE: (packed := pack(state, by_path=in_shards))}
        packed.replicated = self._replicated(packed) if in_shards else set()
        if self.model is not None:
            files[checkpoints.WEIGHTS] = pack_weights(self.model)
        return files

    def _is_same_on_all_ranks(self, name: str) -> bool:
        return name in self.as_built or getattr(self.parts[name], "same_on_all_ranks", False)

    def _replicated(self, packed: Packed) -> set[str]:
        paths = {name: name_for(f"state.parts.{name}.") for name in self.parts}
        starts = tuple(path for name, path in paths.items() if self._is_same_on_all_ranks(name))
        return {name for name in packed.tensors if name.startswith(starts)} | {
            name_for(f"state.parts.{name}.{inner}")
            for name, part in self.parts.items()
            if isinstance(part, nn.Module)
            for inner, _ in part.named_parameters()
        }

    def _per_rank_state(self) -> list[dict[str, Any]]:
        """Each rank's running means, and any state in which it differs from the main rank."""
        if world.current().size == 1:
            return [{"means": self.means.state_dict(), "parts": {}}]
        own = {
            name: saved_buffers(part) if isinstance(part, nn.Module) else _state_of(name, part)
            for name, part in self.parts.items()
            if not self._is_same_on_all_ranks(name)
        }
        prints = {name: fingerprint_without_shards(state) for name, state in own.items()}
        on_main, *others = collectives.gather(prints)
        differing = {}
        for name in (n for n in own if any(e.get(n) != on_main.get(n) for e in others)):
            packed = pack(own[name])  # its shards need all ranks, whichever of them differ
            packed.tensors = {n: whole(each) for n, each in packed.tensors.items()}
            if prints[name] != on_main.get(name):
                differing[name] = packed.copied().unpack()
        packed = pack({"means": self.means.state_dict(), "parts": differing}).copied()
        return [each.unpack() for each in collectives.gather(packed)]

    def restore(self, folder: Path, afresh: Collection[str] = ()) -> None:
        """`afresh` names the parts that stay as they were built."""
        if self.model is not None:  # first, so that its file is unmapped before the rest is read
            load_weights(self.model, checkpoints.located(folder, checkpoints.WEIGHTS))
        file = checkpoints.located(folder, checkpoints.STATE)
        packed = Packed.read(file, self.is_sharded, first_dtensor(self.parts.values()))
        saved = replace(packed, device=None if self.is_sharded else devices.current()).unpack()
        del packed
        own = self._restore_rank(saved["ranks"])
        for name, part in self.parts.items():
            if name in afresh or (name in self.as_built and name in saved["as_built"]):
                continue
            if name in saved["parts"]:
                is_own = name in own and not isinstance(part, nn.Module)
                _load_into(name, part, own[name] if is_own else saved["parts"][name])
            elif name not in self.optional and part is not self.model:
                raise UserError(f"The job's state has '{name}', and the checkpoint does not.")
            elif name in self.optional and not name.startswith("("):
                _log.info(f"{name} is not in the checkpoint, so it starts afresh.")
            if name in own and isinstance(part, nn.Module):
                part.load_state_dict(own[name], strict=False)
        self._restore_optimization(saved, afresh)

    def restore_for_evaluation(self, weights: Path) -> Mapping[str, Any]:
        """The modules and the task alone, from the checkpoint that `weights` is in."""
        saved = read_parts(weights.parent, first_dtensor(self.parts.values()))
        load_weights(self.model, weights)
        restore_task({n: part for n, part in self.parts.items() if part is not self.model}, saved)
        return saved

    def _restore_optimization(self, saved: dict[str, Any], afresh: Collection[str]) -> None:
        then, now, states = saved["as_built"], self.as_built, saved["parts"]
        parts = {name: self.parts[name] for name in now if name in then}
        schedulers = {name: part for name, part in parts.items() if is_scheduler(part)}
        optimizers = {name: part for name, part in parts.items() if name not in schedulers}
        has_new_length = saved.get("total_steps") not in (None, self.timeline.total_steps)
        changed = [
            getattr(part, "optimizer", part)
            for name, part in schedulers.items()
            if name in afresh
            or optimizer_restore.is_rescheduled(part, then[name], now[name], has_new_length)
        ]
        anew = [
            part
            for name, part in schedulers.items()
            if getattr(part, "optimizer", part) in changed
            if name in afresh or not watches_metric(part)
        ]
        steps = self.timeline.schedule_count(states["(progress)"]["step"])
        with optimizer_restore.replayed(anew, list(optimizers.values()), steps):
            for name, part in optimizers.items():
                state = _sharded_like_parameters(part, states[name])
                optimizer_restore.restore_optimizer(part, state, then[name], now[name])
        for name, part in schedulers.items():
            if part not in anew:
                optimizer_restore.restore_scheduler(part, states[name], then[name], now[name])

    def _restore_rank(self, ranks: list[dict[str, Any]]) -> dict[str, Any]:
        here = world.current()
        self.means.restore([each["means"] for each in ranks])
        if len(ranks) == here.size:
            return dict(ranks[here.rank]["parts"])
        if here.rank == 0 and (names := _held_per_rank(ranks)):
            _log.warning(
                f"The {len(ranks)} ranks held different state in {names}. "
                f"All {here.size} now start from rank 0's."
            )
        return {}


def _held_per_rank(ranks: list[dict[str, Any]]) -> str:
    return ", ".join(sorted({name for each in ranks for name in each["parts"]}))
