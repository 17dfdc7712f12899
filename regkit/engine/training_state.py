"""Gathers a checkpoint from the table of state on all ranks, and resumes from one."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from regkit.debug.hashing import fingerprint_without_shards
from regkit.engine import optimizer_restore
from regkit.engine.attributes.built import is_hook
from regkit.engine.attributes.guard import StateGuard
from regkit.engine.extension import check_extension
from regkit.engine.means import WeightedMeans
from regkit.engine.schedulers import is_optimizer, is_scheduler, watches_metric
from regkit.engine.state import ATTRIBUTES, PROGRESS, SCALER, Role, Row, StateTable
from regkit.kinds.timeline import Timeline
from regkit.registry.errors import UserError
from regkit.runs import checkpoints
from regkit.runtime import collectives, devices, world
from regkit.weights.modules import load_weights, pack_weights, saved_buffers
from regkit.weights.packing import Packed, name_for, pack, read_parts
from regkit.weights.shards import cut_like, first_dtensor, is_dtensor, whole

_log = logging.getLogger(__name__)


def _sharded_like_parameters(part: Any, saved: Any) -> Any:
    """Shard an optimizer's saved state as FSDP has sharded its parameters."""
    parameters = [p for group in getattr(part, "param_groups", ()) for p in group["params"]]
    for index, state in saved["state"].items() if any(map(is_dtensor, parameters)) else ():
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = cut_like(parameters[index], value) if value.ndim else value.clone()
    return saved


class TrainingState:
    """Captures and restores the whole state of a run. All ranks call each method."""

    def __init__(
        self,
        table: StateTable,
        model: Any,
        means: WeightedMeans,
        is_sharded: bool,
        timeline: Timeline,
    ) -> None:
        self.table, self.attributes, self.model = table, table.attributes, model
        self.means, self.is_sharded, self.timeline = means, is_sharded, timeline
        self._has_warned = world.current().rank > 0
        self._rows = [row for row in table.rows if row.is_saved]
        self.parts = {row.name: row.part for row in self._rows}
        self.guard = StateGuard(self.attributes)
        self.as_built = {
            name: optimizer_restore.as_built(part)
            for name, part in self.parts.items()
            if is_optimizer(part) or is_scheduler(part)
        }

    def check_can_be_saved(self) -> None:
        """Refuse state that cannot be saved, without waiting for the first checkpoint."""
        for row in self._rows:
            is_model = row.part is self.model
            packed = pack_weights(row.part) if is_model else pack(row.state(), row.name)
            packed.check_can_be_written(row.name)

    def changed_attributes(self) -> dict[str, Any]:
        self.guard.check_structure()
        attributes = self.attributes.state_dict()
        self.guard.check_frozen_norms()
        return attributes

    def capture(self, in_shards: bool) -> dict[str, Packed]:
        """Return the files of a checkpoint, on the ranks that write."""
        attributes = self.changed_attributes()
        ranks = self._per_rank_state(attributes)
        names = [name for name in _held_per_rank(ranks) if not _is_hooks_attribute(name)]
        if self.means.is_exact and names and not self._has_warned:
            self._has_warned = True
            _log.warning(
                f"The ranks hold different state in {_listed(names)}. Whatever uses that state "
                "depends on the number of processes, despite trainer.exact."
            )
        if world.current().rank and not (self.is_sharded or in_shards):
            return {}
        return self.files(ranks, attributes, in_shards)

    def files(
        self, ranks: list[dict[str, Any]], attributes: dict[str, Any], in_shards: bool
    ) -> dict[str, Packed]:
        parts = {row.name: row.state() for row in self._rows if row.part is not self.model}
        parts[ATTRIBUTES] = attributes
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

    def _per_rank_state(self, attributes: dict[str, Any]) -> list[dict[str, Any]]:
        """Return each rank's running means, and any state in which it differs from rank 0."""
        if world.current().size == 1:
            return [{"means": self.means.state_dict(), "parts": {}}]
        own = {
            row.name: saved_buffers(row.part) if isinstance(row.part, nn.Module) else row.state()
            for row in self._rows
            if not self._is_same_on_all_ranks(row.name)
        }
        own |= {f"{ATTRIBUTES}{path}": entry for path, entry in attributes.items()}
        fingerprints = {name: fingerprint_without_shards(state) for name, state in own.items()}
        on_main, *others = collectives.gather(fingerprints)
        differing: dict[str, Any] = {name: None for name in on_main if name not in own}
        for name in (n for n in own if any(e.get(n) != on_main.get(n) for e in others)):
            packed = pack(own[name])  # its shards need all ranks, whichever of them differ
            packed.tensors = {n: whole(each) for n, each in packed.tensors.items()}
            if fingerprints[name] != on_main.get(name):
                differing[name] = packed.copied().unpack()
        packed = pack({"means": self.means.state_dict(), "parts": differing}).copied()
        return [each.unpack() for each in collectives.gather(packed)]

    def resume(self, folder: Path, not_restored: Collection[str] = ()) -> None:
        """Restore every role, for a resume, except for the parts that `not_restored` names."""
        if self.model is not None:  # first, so that its file is unmapped before the rest is read
            load_weights(self.model, checkpoints.located(folder, checkpoints.WEIGHTS))
        file = checkpoints.located(folder, checkpoints.STATE)
        packed = Packed.read(file, self.is_sharded, first_dtensor(self.parts.values()))
        packed = replace(packed, device=None if self.is_sharded else devices.current())
        saved = packed.unpack()
        packed.refuse_undefined_enums()
        del packed
        parts, own = saved["parts"], self._restore_rank(saved["ranks"])
        for row in self.table.rows:
            name, part = row.name, row.part
            if name in not_restored or (name in self.as_built and name in saved["as_built"]):
                continue
            if name in parts:
                is_own = name in own and not isinstance(part, nn.Module)
                row.load(own[name] if is_own else parts[name])
            elif part is not self.model:
                self._check_may_be_new(row, parts)
            if name in own and isinstance(part, nn.Module):
                part.load_state_dict(own[name], strict=False)
        self._restore_optimization(saved, not_restored)
        if ATTRIBUTES in parts:
            ours = {n.removeprefix(ATTRIBUTES): e for n, e in own.items() if _is_attribute(n)}
            entries = (parts[ATTRIBUTES] | ours).items()
            parts[ATTRIBUTES] = {path: entry for path, entry in entries if entry is not None}
        self.table.load_attributes(parts, None)

    def _check_may_be_new(self, row: Row, saved: Mapping[str, Any]) -> None:
        if row.role in (Role.TASK, Role.CONFIGURED) or row.name == SCALER:
            if row.name in self.parts and row.name != SCALER:
                _log.info(f"{row.name} is not in the checkpoint, so it starts afresh.")
        elif not (ATTRIBUTES in saved and self.attributes.has(saved[ATTRIBUTES], row.name)):
            raise UserError(f"The job's state has '{row.name}', and the checkpoint does not.")

    def load_for_evaluation(self, weights: Path) -> Mapping[str, Any]:
        """Restore the modules and the task alone, from the checkpoint that `weights` is in."""
        saved = read_parts(weights.parent, first_dtensor(self.parts.values()))
        self.attributes.rewind([*self.attributes.modules, "task"], saved.get(ATTRIBUTES, ()))
        load_weights(self.model, weights)
        self.table.load(saved, (Role.WEIGHTS, Role.TASK))
        return saved

    def _restore_optimization(self, saved: dict[str, Any], not_restored: Collection[str]) -> None:
        then, now, states = saved["as_built"], self.as_built, saved["parts"]
        parts = {name: self.parts[name] for name in now if name in then}
        schedulers = {name: part for name, part in parts.items() if is_scheduler(part)}
        optimizers = {name: part for name, part in parts.items() if name not in schedulers}
        has_new_length = saved.get("total_steps") not in (None, self.timeline.total_steps)
        lengths = saved.get("total_steps", 0), states[PROGRESS]["step"]
        for name, part in schedulers.items():
            if has_new_length and name not in not_restored:
                check_extension(part, list(optimizers.values()), self.timeline, *lengths)
        changed = [
            getattr(part, "optimizer", part)
            for name, part in schedulers.items()
            if name in not_restored
            or optimizer_restore.is_rescheduled(part, then[name], now[name], has_new_length)
        ]
        to_replay = [
            part
            for name, part in schedulers.items()
            if getattr(part, "optimizer", part) in changed
            if name in not_restored or not watches_metric(part)
        ]
        steps = self.timeline.schedule_count(states[PROGRESS]["step"])
        with optimizer_restore.replayed(to_replay, list(optimizers.values()), steps):
            for name, part in optimizers.items():
                state = _sharded_like_parameters(part, states[name])
                optimizer_restore.restore_optimizer(part, state, then[name], now[name])
        for name, part in schedulers.items():
            if part not in to_replay:
                optimizer_restore.restore_scheduler(part, states[name], then[name], now[name])

    def _restore_rank(self, ranks: list[dict[str, Any]]) -> dict[str, Any]:
        here = world.current()
        self.means.restore([each["means"] for each in ranks])
        if len(ranks) == here.size:
            return dict(ranks[here.rank]["parts"])
        if here.rank == 0 and (names := _held_per_rank(ranks)):
            _log.warning(
                f"The {len(ranks)} ranks held different state in {_listed(names)}. "
                f"All {here.size} now start from rank 0's."
            )
        return {}


def _held_per_rank(ranks: list[dict[str, Any]]) -> list[str]:
    return sorted({name for each in ranks for name in each["parts"]})


def _is_attribute(name: str) -> bool:
    return name.startswith(ATTRIBUTES)


def _is_hooks_attribute(name: str) -> bool:
    """Return whether it is a hook's, such as a clock, or bookkeeping. Those may differ by rank."""
    path = name.removeprefix(ATTRIBUTES).lstrip("+")
    return _is_attribute(name) and (is_hook(path) or path.startswith("("))


def _listed(names: list[str]) -> str:
    shown = list(dict.fromkeys(name.removeprefix(ATTRIBUTES).lstrip("+") for name in names))
    return ", ".join(shown[:6]) + ", ..." * (len(shown) > 6)
