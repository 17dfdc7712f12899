"""torch's `fully_shard`."""

import functools
import logging
from collections import Counter
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from regkit.engine.settings import RunSettings
from regkit.engine.strategies.base import parameters_of
from regkit.engine.strategies.sharded import Sharded
from regkit.kinds.schema import TrainerConfig
from regkit.kinds.selection import Selection, listed
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runtime import collectives, world
from regkit.weights.modules import saved_buffers
from regkit.weights.shards import is_dtensor
from regkit.weights.task_weights import TaskWeights

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class FSDP(Sharded):
    forward_is_collective = True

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
        if self.config.activation_checkpointing and not units:
            raise UserError(
                "activation_checkpointing applies to the units, and there are none. Set "
                "trainer.fsdp.wrap."
            )
        for unit in (*units, module):
            if self.config.activation_checkpointing and unit is not module:
                unit.forward = functools.partial(checkpoint, unit.forward, use_reentrant=False)
            self._sharded_init.restore([*unit.parameters(), *unit.buffers()])
            # The root too, so that outside a forward pass every parameter is the sharded one.
            fully_shard(unit, mesh=self.mesh, reshard_after_forward=True)
        self._sharded_init.restore_rest()
        collectives.broadcast_tensors(list(saved_buffers(module).values()))
        kinds = ", ".join(
            f"{count} {name}"
            for name, count in Counter(type(u).__name__.removeprefix("FSDP") for u in units).items()
        )
        logging.getLogger(__name__).info(
            f"FSDP gathers in turn: {kinds or 'nothing, but the whole model at once'}"
        )

    def _units(self, model: nn.Module) -> list[nn.Module]:
        """The modules that are gathered one at a time, the inner ones first."""
        for name in listed(self.config.wrap):
            if not list(Selection(type=name).modules(model)):
                types = sorted({type(each).__name__ for each in model.modules()})
                raise UserError(f"trainer.fsdp.wrap: no module is a {name}. {suggest(name, types)}")
        by_type = {id(each) for _, each in Selection(type=self.config.wrap).modules(model)}
        uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
        units: dict[int, nn.Module] = {}

        def size_left_in(module: nn.Module, is_listed: bool) -> int:
            size = sum(p.numel() for p in module.parameters(recurse=False))
            size += sum(
                size_left_in(child, isinstance(module, _CONTAINERS)) for child in module.children()
            )
            # Elsewhere a parent may well use its child's weight without calling it.
            by_size = is_listed and size >= self.config.min_parameters
            own = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
            can_stand_alone = all(uses[key] == count for key, count in own.items())  # or it is tied
            is_callable = type(module).forward is not nn.Module.forward and module is not model
            is_chosen = id(module) in by_type if self.config.wrap else by_size
            if is_chosen and can_stand_alone and is_callable:
                units[id(module)] = module
                return 0
            return size

        size_left_in(model, False)
        return list(units.values())

    def _leaves(self, loss: Tensor) -> list[Tensor]:
        """The gathered parameters, which only the graph shows."""
        seen: set[Any] = {loss.grad_fn} - {None}
        waiting = list(seen)
        while waiting:
            fresh = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
            seen |= fresh
            waiting += fresh
        return [node.variable for node in seen if hasattr(node, "variable")]

    def _set_up_optimizers(self) -> None:
        if not all(map(is_dtensor, parameters_of(self.optimizers))):
            raise UserError(
                "The optimizer has a parameter that FSDP does not train. FSDP replaces a module's "
                "parameters, so call loop.prepare on it before you build its optimizer."
            )


def _shard_count(trainer: TrainerConfig, ranks: int, ranks_per_node: int) -> int:
    over = trainer.fsdp.shard_over
    return over if isinstance(over, int) else {"all": ranks, "node": ranks_per_node}[over]
