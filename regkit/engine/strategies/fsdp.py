"""torch's `fully_shard`."""

import functools
import inspect
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from regkit.config.component import ArgumentProblem
from regkit.engine.holdings import holdings_of, is_metric, parameters_of
from regkit.engine.modes import forward_side_effects_undone, metric_updates_undone
from regkit.engine.settings import RunSettings
from regkit.engine.strategies.base import Weight
from regkit.engine.strategies.layers import CONTAINERS, can_be_called
from regkit.engine.strategies.recomputing import recompute
from regkit.engine.strategies.sharded import Sharded
from regkit.kinds.logged import collecting
from regkit.kinds.schema import TrainerConfig
from regkit.kinds.selection import Selection, listed
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runtime import collectives, world
from regkit.runtime.torch_private.distributed import init_fsdp_root, is_in_fsdp_forward
from regkit.runtime.torch_private.optim import fused_adam_on
from regkit.weights import adapters
from regkit.weights.modules import saved_buffers
from regkit.weights.sharded_init import ShardedInit
from regkit.weights.shards import is_dtensor, local
from regkit.weights.task_weights import TaskWeights

_DTYPES = {None: None, "fp32": torch.float32, "bf16": torch.bfloat16}
_log = logging.getLogger(__name__)


class FSDP(Sharded):
    forward_is_collective = takes_token_batches = True

    @classmethod
    def check(cls, trainer: TrainerConfig, device: str) -> Iterator[ArgumentProblem]:
        if trainer.fsdp.param_dtype == "bf16" and trainer.precision == "fp32":
            yield ("fsdp", "param_dtype"), "bf16 needs trainer.precision=bf16."
        yield from super().check(trainer, device)

    @classmethod
    def shards_held(cls, trainer: TrainerConfig) -> bool:
        return trainer.fsdp.shard_held

    @classmethod
    def shard_counts(cls, trainer: TrainerConfig, ranks: int, nodes: int) -> tuple[int, int, int]:
        count = _shard_count(trainer, ranks, ranks // nodes)
        return count, count, count

    def __init__(self, settings: RunSettings) -> None:
        here, self.config = world.current(), settings.trainer.fsdp
        ways = _shard_count(settings.trainer, here.size, here.local_size)
        if here.size % ways:
            raise UserError(
                f"trainer.fsdp.shard_over is {ways}, which does not divide {here.size} processes."
            )
        super().__init__(settings)
        self.replicas = here.size // ways
        axes = {"replicate": self.replicas, "shard": ways} if self.replicas > 1 else {"shard": ways}
        self.mesh = init_device_mesh(
            settings.device.type, tuple(axes.values()), mesh_dim_names=tuple(axes)
        )
        self._roots: list[Any] = []
        self._holders: dict[str, Any] = {}
        self._replicas_group = None
        if self.replicas > 1 and settings.layout.count > here.size:
            # torch would all-reduce after each micro-batch or, if told not to, lose the gradients
            # of a unit that the last micro-batch leaves out.
            self._replicas_group, self.mesh = self.mesh.get_group("replicate"), self.mesh["shard"]

    def _place_module(self, module: nn.Module) -> None:
        if isinstance(module, TaskWeights):  # it is never called, but its children are
            for name, _ in module.named_parameters(recurse=False):
                raise UserError(
                    f"FSDP gathers weights as their module is called, and the task's '{name}' is "
                    "in none. Put it in a module whose forward uses it, and train that."
                )
            for child in module.children():
                self._place_module(child)
            return
        if scalars := [name for name, parameter in module.named_parameters() if not parameter.ndim]:
            raise UserError(
                f"FSDP cannot shard the scalar parameter {scalars[0]}. Give it shape [1]."
            )
        units = self._units(module)
        if not self.modules:  # the model; a further module may well be small
            self._check_units(module, units)
        adapters.keep_meta_copy(module)
        recompute(module, units if self.config.activation_checkpointing else [])
        _log.info(
            f"FSDP gathers in turn: {_tally(units) or 'nothing, but the whole model at once'}"
        )
        self._shard(module, units, self._sharded_init)
        if self.config.param_dtype:  # torch takes the gradients' dtypes from what is trainable now
            init_fsdp_root(module)
        self._sharded_init.restore_rest()
        collectives.broadcast_tensors(list(saved_buffers(module).values()))

    def _check_units(self, model: nn.Module, units: list[nn.Module]) -> None:
        for name in listed(self.config.wrap):
            if not list(Selection(type=name).modules(model)):
                types = sorted({type(each).__name__ for each in model.modules()})
                raise UserError(f"trainer.fsdp.wrap: no module is a {name}. {suggest(name, types)}")
        if self.config.activation_checkpointing and not units:
            raise UserError(
                "activation_checkpointing applies to the units, and there are none. Set "
                "trainer.fsdp.wrap."
            )

    def place_held(self, path: str, module: nn.Module, built_with: ShardedInit) -> None:
        """Shard only a held module's units, so that the task can still call any part of it."""
        is_wanted = self.config.shard_held and path.split(".")[0] == "task"
        units = self._units(module) if is_wanted and not is_metric(module) else []
        units = [unit for unit in units if all(map(_can_be_held_in_shards, unit.parameters()))]
        rest = set(module.parameters()).difference(*(unit.parameters() for unit in units))
        built_with.restore([p for p in module.parameters() if p in rest] + list(module.buffers()))
        if not units and not any(map(is_dtensor, rest)):
            super().place_held(path, module, built_with)
            return
        for parameter in (each for each in rest if not is_dtensor(each)):
            parameter.data = parameter.data.to(self.settings.device)
        if units:
            _log.info(f"{path} is sharded too: {_tally(units)}")
        if can_be_called(module) and not any(p.requires_grad or is_dtensor(p) for p in rest):
            self._shard(module, units, built_with, ignored_params=rest)
            init_fsdp_root(module)  # under a root, each unit is gathered during the one before
            return
        for unit in units:
            self._shard(unit, [], built_with)
        for buffer in module.buffers():
            buffer.data = buffer.data.to(self.settings.device)

    def _shard(
        self, root: nn.Module, units: list[nn.Module], built_with: ShardedInit, **of_root: Any
    ) -> None:
        config, is_cuda = self.config, self.settings.device.type == "cuda"
        param_dtype, reduce_dtype = _DTYPES[config.param_dtype], _DTYPES[config.reduce_dtype]
        # Without a `reduce_dtype`, torch would reduce in `param_dtype` too.
        policy = fsdp.MixedPrecisionPolicy(
            param_dtype, reduce_dtype or (param_dtype and torch.float32)
        )
        # The root is resharded too, so that outside a forward pass each parameter is the shard.
        options: dict[str, Any] = {"mesh": self.mesh, "reshard_after_forward": True}
        if config.cpu_offload:
            options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=is_cuda)
        for unit in (*units, root):
            built_with.restore([*unit.parameters(), *unit.buffers()])
            own = of_root if unit is root else {}
            for layer in _with_statistics(unit, own) if config.param_dtype == "bf16" else ():
                fsdp.fully_shard(layer, **options)  # its kernels need the dtype of its buffers
            if not isinstance(unit, fsdp.FSDPModule):
                fsdp.fully_shard(unit, mp_policy=policy, **options, **own)
        self._roots.append(root)
        if inspect.ismethod(getattr(root, "generate", None)):
            _wrap_generate(root, config.gather_to_generate)

    def _units(self, model: nn.Module) -> list[nn.Module]:
        """Return the modules that are gathered one at a time, the inner ones first."""
        by_type = {id(each) for _, each in Selection(type=self.config.wrap).modules(model)}
        uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
        units: dict[int, nn.Module] = {}

        def size_left_in(module: nn.Module, is_listed: bool) -> int:
            size = sum(p.numel() for p in module.parameters(recurse=False))
            size += sum(
                size_left_in(child, isinstance(module, CONTAINERS)) for child in module.children()
            )
            # Elsewhere a parent may well use its child's weight without calling it.
            by_size = is_listed and size >= self.config.min_parameters
            own = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
            can_stand_alone = all(uses[key] == count for key, count in own.items())  # or it is tied
            is_callable = can_be_called(module) and module is not model
            is_chosen = id(module) in by_type if self.config.wrap else by_size
            if is_chosen and can_stand_alone and is_callable:
                units[id(module)] = module
                return 0
            return size

        size_left_in(model, False)
        return list(units.values())

    def watch(self, holders: Mapping[str, Any]) -> None:
        self._holders |= holders

    @contextmanager
    def discarding(self) -> Iterator[None]:
        held = holdings_of("task", self._holders.get("task")).values()
        modules = [*self.modules, *(each for each in held if isinstance(each, nn.Module))]
        inner = (each for module in modules for each in module.modules())
        objects = list(filter(is_metric, [*held, *inner]))
        with collecting(), forward_side_effects_undone(modules), metric_updates_undone(objects):
            yield

    def _leaves(self, loss: Tensor) -> list[Tensor]:
        """Return the gathered parameters, which only the autograd graph shows."""
        seen: set[Any] = {loss.grad_fn} - {None}
        waiting = list(seen)
        while waiting:
            fresh = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
            seen |= fresh
            waiting += fresh
        return [node.variable for node in seen if hasattr(node, "variable")]

    def _reduce(self, optimizers: Sequence[Any]) -> Weight | None:
        if self._replicas_group is not None:
            collectives.average_over(self._replicas_group, self.gradients(optimizers))
        return super()._reduce(optimizers)

    def step(self, optimizer: Any, *closure: Any) -> None:
        with fused_adam_on(local):
            super().step(optimizer, *closure)

    def recover_from_failed_pass(self) -> None:
        for root in self._roots:
            # The root may not have run, or may have run inside another.
            with suppress(RuntimeError, AttributeError):
                root.reset_iter_state()

    def _set_up_optimizers(self) -> None:
        if not all(map(is_dtensor, parameters_of(self.optimizers))):
            raise UserError(
                "The optimizer has a parameter that FSDP does not train. FSDP replaces a module's "
                "parameters, so call loop.prepare on it before you build its optimizer."
            )


def _can_be_held_in_shards(parameter: Tensor) -> bool:
    """Return whether it is frozen, not scalar, and not already sharded with another module."""
    return parameter.ndim > 0 and not (parameter.requires_grad or is_dtensor(parameter))


def _tally(units: list[nn.Module]) -> str:
    counts = Counter(type(unit).__name__ for unit in units)
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def _with_statistics(unit: nn.Module, options: dict[str, Any]) -> Iterator[nn.Module]:
    """Yield the layers with running statistics, unless their weights are sharded or ignored."""
    ignored = options.get("ignored_params", ())
    for layer in unit.modules():
        own = [p for p in layer.parameters(recurse=False) if not is_dtensor(p) and p not in ignored]
        if own and getattr(layer, "track_running_stats", False):
            yield layer


def _wrap_generate(root: Any, gathers_all: bool) -> None:
    """Gather weights around `generate`, which calls any submodule, as often as each rank needs."""
    bare, units = root.generate, [m for m in root.modules() if isinstance(m, fsdp.FSDPModule)]
    kept = units if gathers_all else [root]

    def gathered(*args: Any, **kwargs: Any) -> Any:
        for unit in kept:
            unit.unshard()
        return bare(*args, **kwargs)

    root.generate = gathered
    fsdp.register_fsdp_forward_method(root, "generate")
    registered = root.generate

    @functools.wraps(bare)
    def generate(*args: Any, **kwargs: Any) -> Any:
        if is_in_fsdp_forward(root):
            return bare(*args, **kwargs)
        try:
            for unit in kept:
                unit.set_reshard_after_forward(False, recurse=False)
            return registered(*args, **kwargs)
        finally:
            for unit in kept:
                unit.set_reshard_after_forward(True, recurse=False)
                unit.reshard()

    root.generate = generate


def _shard_count(trainer: TrainerConfig, ranks: int, ranks_per_node: int) -> int:
    over = trainer.fsdp.shard_over
    return over if isinstance(over, int) else {"all": ranks, "node": ranks_per_node}[over]
