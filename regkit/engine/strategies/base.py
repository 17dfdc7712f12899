"""Placement, backward, gradient reduction, clipping and the optimizer's step.

This is all of it for one process. A subclass says how several ranks share the work.
"""

import logging
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from regkit.config.component import ArgumentProblem
from regkit.engine.data.fetching import Loaded
from regkit.engine.holdings import parameters_of, walk
from regkit.engine.means import is_on_host
from regkit.engine.modes import to_train_mode
from regkit.engine.schedulers import is_optimizer
from regkit.engine.settings import RunSettings
from regkit.engine.strategies import layers, recomputing
from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.records import Output
from regkit.kinds.schema import TrainerConfig
from regkit.registry.errors import UserError
from regkit.runtime import collectives, devices, world
from regkit.runtime.torch_private import optim
from regkit.weights.modules import saved_buffers
from regkit.weights.sharded_init import ShardedInit

Weight = float | Tensor
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NOTHING = nullcontext()
_UPDATES_UNTIL_UNUSED = 200
_HOW_TO_UNFREEZE = (
    "To train a layer only from step N on, leave it trainable at the start, and call "
    "layer.requires_grad_(step.number >= N) in a hook's around_step."
)
_log = logging.getLogger(__name__)


class Strategy:
    is_sharded = False
    """Each rank holds only a part of the state, so all ranks take part in saving it."""
    forward_is_collective = False
    """All ranks have to run the same number of forward passes."""
    takes_one_module = False
    metric_objects: Sequence[Any] = ()
    """The metric objects that it updates on all ranks, whichever rank's batch has returned them."""
    writes_shards = True
    """It works with `trainer.checkpoint_format: sharded`."""
    takes_token_batches = False
    """Its steps may differ in their number of micro-batches, also between the ranks."""
    can_repeat = True
    """A step's passes can be run again, to find where a NaN began."""
    on_device: ClassVar[dict[str, str]] = {}
    """The strategy that replaces this one on a device type."""
    when_exact: ClassVar[str | None] = None
    """The strategy that replaces this one under `trainer.exact`. Without one, that is refused."""

    @classmethod
    def check(cls, trainer: TrainerConfig, device: str) -> Iterator[ArgumentProblem]:
        """Yield the `trainer` keys that this strategy cannot work with, for `regkit check`."""
        yield from ()

    @classmethod
    def shard_counts(cls, trainer: TrainerConfig, ranks: int, nodes: int) -> tuple[int, int, int]:
        """Count the shards of the parameters, of the gradients and of the optimizer's state."""
        return 1, 1, 1

    @classmethod
    def shards_held(cls, trainer: TrainerConfig) -> bool:
        """Return whether `place_held` shards the task's modules, so no rank builds them whole."""
        return False

    @classmethod
    def zero_stage(cls, trainer: TrainerConfig) -> int | None:
        """Return DeepSpeed's ZeRO stage, for accelerate to report."""
        return None

    def __init__(self, settings: RunSettings) -> None:
        self.settings, precision = settings, settings.trainer.precision
        self._syncs_statistics = settings.trainer.sync_batchnorm and settings.layout.processes > 1
        if self._syncs_statistics and settings.device.type == "cpu":
            raise UserError(
                "torch's SyncBatchNorm needs GPUs. Set trainer.sync_batchnorm=false, or run on "
                "one process."
            )
        self.modules: list[nn.Module] = []
        self.optimizers: list[Any] = []
        self.scaler = torch.amp.GradScaler(settings.device.type) if precision == "fp16" else None
        self.own_losses: list[tuple[Tensor, Weight]] = []
        """This rank's losses and weights in the latest update."""
        self.pending_losses: list[tuple[Tensor, Weight]] = []
        self._totals: Tensor | None = None
        # A loss is scaled by weight / unit until the total weight is known.
        self._unit: Weight = settings.layout.batch_size
        self._device_type, self._autocast_dtype = settings.device.type, _DTYPES.get(precision)
        self._parameters: list[Tensor] = []
        self._group_sizes: list[int] = []
        self._never_optimized: list[tuple[str, Tensor]] = []
        self._unused: list[tuple[str, Tensor]] = []
        """The optimized parameters that have had no gradient yet."""
        self._updates = 0

    # Before the first step.

    def building(self) -> AbstractContextManager[None]:
        """Return the context in which the model is constructed and initialised."""
        return nullcontext()

    def prepare(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise UserError(f"loop.prepare takes an nn.Module, not a {type(module).__name__}.")
        if any(module is each for each in self.modules):
            return
        refuse_lazy(module)
        trainer = self.settings.trainer
        if trainer.sync_batchnorm and self._device_type not in ("cpu", "mps"):
            layers.synchronize_batch_norm(module)
        if not self.modules:  # the model; a further module need not have such blocks
            recomputing.refuse_unmatched(module, trainer.activation_checkpointing)
        chosen = recomputing.chosen_modules(module, trainer.activation_checkpointing)
        self._place_module(module)
        recomputing.recompute(module, chosen)
        to_train_mode(module, announce=self.settings.total_steps > 0)
        backend = trainer.compile if isinstance(trainer.compile, str) else "inductor"
        blocks = list(layers.repeated_blocks(module)) if trainer.compile_blocks else []
        if blocks:
            layers.turn_off_kv_cache(module)
        wrappers = filter(None, map(recomputing.wrapper_of, module.modules()))
        for wrapper in wrappers if trainer.compile or trainer.compile_blocks else ():
            wrapper.compiled = torch.compile(wrapper.forward, **self._compile_options(backend))
        for block in (each for each in blocks if not recomputing.wrapper_of(each)):
            self._compile(block, backend)
        if not blocks and (trainer.compile or trainer.compile_blocks):
            if trainer.compile_blocks and not self.modules and world.current().rank == 0:
                _log.warning("The model has no repeated blocks, so it is compiled as a whole.")
            self._compile_whole(module, backend)
        self.modules.append(module)

    def prepare_state(self, state: Mapping[str, Any]) -> tuple[Any, list[Any]]:
        """Prepare the modules that a job trains, and return its model and its optimizers."""
        for part in state.values():
            if isinstance(part, nn.Module) and any(p.requires_grad for p in part.parameters()):
                self.prepare(part)
        if (model := state.get("model", next(iter(self.modules), None))) is not None:
            self.prepare(model)
        return model, list(filter(is_optimizer, state.values()))

    def _compile_options(self, backend: Any) -> dict[str, Any]:
        return {"backend": backend}

    def _compile(self, module: nn.Module, backend: Any) -> None:
        """Compile it in place, so that it keeps its names and its methods."""
        module.compile(**self._compile_options(backend))

    def _compile_whole(self, module: nn.Module, backend: str) -> None:
        self._compile(module, backend)

    def place_held(self, path: str, module: nn.Module, built_with: ShardedInit) -> None:
        """Place a frozen module that the task or a hook holds."""
        devices.move_module(module, self.settings.device)

    def watch(self, holders: Mapping[str, Any]) -> None:
        """Take the task, the hooks and the job's state by name, to find the modules in them."""

    def _place_module(self, module: nn.Module) -> None:
        module.to(self.settings.device)
        collectives.broadcast_tensors([*module.parameters(), *saved_buffers(module).values()])

    def start(self, optimizers: list[Any], plain: bool = False) -> None:
        """Take the job's optimizers, before the first step. `plain` is as in `Loop.steps`."""
        self.optimizers = optimizers
        given = set(map(id, parameters_of(optimizers)))  # DeepSpeed is about to replace them
        self._set_up_optimizers()
        optimized = {id(p): p for p in parameters_of(optimizers)}
        named = [pair for module in self.modules for pair in module.named_parameters()]
        self._parameters = list(({id(p): p for _, p in named} | optimized).values())
        self._group_sizes = _group_sizes(optimizers)
        self._never_optimized = [
            (name, p) for name, p in named if not p.requires_grad and id(p) not in optimized
        ]
        self._unused = [(name, p) for name, p in named if id(p) in optimized]
        if optimizers:
            left_out = [name for name, p in named if p.requires_grad and id(p) not in given]
            _warn_of(left_out, "No optimizer has", "Pass them to one, or freeze them.")
            unlisted = [path for each in self.modules for path in _unregistered(each, given)]
            _warn_of(unlisted, "The model does not register", "Use an nn.ModuleList or ModuleDict.")

    def warn_of_unused_parameters(self) -> None:
        names = [name for name, p in self._unused if p.requires_grad and self._updates]
        fix = "Have the loss depend on them, or freeze them."
        _warn_of(names, f"In {self._updates} updates, no gradient has reached", fix)
        self._unused = []

    def _set_up_optimizers(self) -> None:
        """Move the state that an optimizer made on the CPU, before its module was placed."""
        for optimizer in self.optimizers:
            for parameter, state in getattr(optimizer, "state", {}).items():
                for key, value in state.items() if isinstance(parameter, Tensor) else ():
                    is_per_element = isinstance(value, Tensor) and value.shape == parameter.shape
                    if is_per_element and key != "step":
                        state[key] = value.to(parameter.device)

    def for_checkpoint(self, part: Any) -> Any:
        """Return the object whose `state_dict` stands for this part of the job's state."""
        return part

    def close(self) -> None:
        pass

    # A step, in the order of the calls.

    def begin_step(self) -> None:
        if self.pending_losses:
            raise UserError(
                "A step called backward() and no update(). Gradients cannot be carried into the "
                "next step, as no checkpoint holds them: set trainer.micro_batch_size instead."
            )
        self.own_losses, self._totals = [], None

    def around_pass(self, layout: BatchLayout) -> AbstractContextManager[Any]:
        """Return the context around one `for batch in step`. `layout` is this step's."""
        return _NOTHING

    def discarding(self) -> AbstractContextManager[Any]:
        """With `forward_is_collective`, return the context of a pass that must leave no trace."""
        raise NotImplementedError

    def around_micro_batch(self, position: int) -> AbstractContextManager[Any]:
        return self.autocast()

    def place(self, batch: Any) -> Any:
        if self._device_type == "cpu":
            return batch
        return devices.place_batch(batch, self.settings.device)

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        if self._autocast_dtype is None:
            return _NOTHING
        # Its cache would outlast an update inside a micro-batch, and hold sharded weights whole.
        return torch.autocast(self._device_type, self._autocast_dtype, enabled, cache_enabled=False)

    def backward(self, output: Output, weight: Weight, is_last: bool) -> None:
        """Add a micro-batch's gradients. `is_last` marks the rank's last one before an update."""
        is_known = is_on_host(weight)
        weight = 0 if is_known and not weight else weight
        self.pending_losses.append((output.loss.detach(), weight))
        loss = self._scale_loss(output.loss, weight)
        with self.autocast(False):
            if loss is None or output.finite_when_empty or (is_known and weight):
                self._backward(loss, is_last)
                return
            # A mean over nothing has NaN gradients, which scaling the loss by 0 does not remove.
            with _gradients_zeroed_if(torch.as_tensor(weight == 0), self._leaves(loss)):
                self._backward(loss, is_last)

    def discount(self, weight: Weight) -> None:
        """Take the latest loss's weight out of the total, since its samples have been counted."""
        self.pending_losses.append((torch.zeros_like(self.pending_losses[-1][0]), -weight))

    def _scale_loss(self, loss: Tensor, weight: Weight) -> Tensor | None:
        """Scale the loss by its weight, or return None if that is known to be 0."""
        is_known = is_on_host(weight)
        is_only = self.settings.layout.count == 1 and len(self.pending_losses) == 1
        if is_only:  # so that the only loss needs no scaling
            self._unit = (weight or 1) if is_known else weight + (weight == 0)
        if not (is_only and is_known):
            loss = loss * (weight / self._unit)
        loss = self.scaler.scale(loss) if self.scaler else loss
        # SyncBatchNorm's backward pass has collectives, in which the other ranks wait.
        return None if is_known and not weight and not self._syncs_statistics else loss

    def _leaves(self, loss: Tensor) -> list[Tensor]:
        """List the tensors in which the backward pass accumulates gradients."""
        return [parameter for parameter in self._parameters if parameter.requires_grad]

    def _backward(self, loss: Tensor | None, is_last: bool) -> None:
        if loss is not None:
            optim.backward(loss)

    def reduce_gradients(self, optimizers: Sequence[Any]) -> None:
        """Make `.grad` the gradient of the weighted mean loss over all micro-batches and ranks."""
        if not self.pending_losses:
            raise UserError(
                "step.update() found no gradients. Call step.backward(loss) for each micro-batch "
                "first. For two optimizers on one loss, write step.update(first, second)."
            )
        self.own_losses, self.pending_losses, self._totals = self.pending_losses, [], None
        factor = self._reduce(optimizers)
        if self._unused:
            self._unused = [pair for pair in self._unused if pair[1].grad is None]
            self._updates += 1
            if self._updates == _UPDATES_UNTIL_UNUSED:
                self.warn_of_unused_parameters()
        # Only on the CPU can a tensor be compared without waiting for the device.
        if factor is not None and not (self._device_type == "cpu" and factor == 1):
            self._scale_gradients(optimizers, factor)
        if self.scaler:
            _unscale(self.scaler, optimizers, self.settings.device)

    def _reduce(self, optimizers: Sequence[Any]) -> Weight | None:
        """Sum the gradients over the ranks. Return the factor that makes that sum the mean."""
        layout, losses = self.settings.layout, self.own_losses
        if layout.processes > 1:
            self._totals = self._all_reduce(optimizers, weighted_totals(losses))
            return self._unit / self._totals[1].clamp(min=1e-20)
        if layout.count == 1 and len(losses) == 1:
            return None
        total: Any = sum(weight for _, weight in losses)
        if isinstance(total, Tensor):
            return self._unit / total.clamp(min=1e-20)
        return self._unit / total if total and total != self._unit else None

    def _factor_after_averaging(self) -> Weight:
        """Return `_reduce`'s factor for gradients that the backward pass has already averaged."""
        self._totals = weighted_totals(self.own_losses)
        collectives.reduce_tensors([self._totals])
        if self._totals.is_cpu and not self._totals[1]:
            self.zero_grad()  # as in one process, where no backward pass has run
        return self._unit * self.settings.layout.processes / self._totals[1].clamp(min=1e-20)

    def _all_reduce(self, optimizers: Sequence[Any], totals: Tensor) -> Tensor:
        """Sum the gradients in place, and return the sum of `totals`."""
        raise NotImplementedError

    @torch.no_grad()
    def _scale_gradients(self, optimizers: Sequence[Any], factor: Weight) -> None:
        optim.scale_each(self.gradients(optimizers), factor)

    def recover_from_failed_pass(self) -> None:
        """Forget a trial pass that has raised on all ranks."""

    def check_param_groups(self) -> None:
        """Refuse a change to which parameters are optimized, as no checkpoint could follow it."""
        if _group_sizes(self.optimizers) != self._group_sizes:
            raise UserError(
                "An optimizer's parameters have changed, so the run could not resume. "
                + _HOW_TO_UNFREEZE
            )
        for name, parameter in self._never_optimized:
            if parameter.requires_grad:
                raise UserError(
                    f"{name} has been unfrozen, and no optimizer has it, since it was frozen when "
                    f"they were built. {_HOW_TO_UNFREEZE}"
                )

    def clip(self, optimizers: Sequence[Any], limit: float) -> Tensor:
        """Clip the gradients, and return their norm before that."""
        return nn.utils.clip_grad_norm_(parameters_of(optimizers), limit)

    def step(self, optimizer: Any, *closure: Any) -> None:
        if self.scaler:
            self.scaler.step(optimizer)
        elif closure:
            optimizer.step(*closure)
        else:
            optim.step(optimizer)

    def skip(self) -> None:
        """Skip the update. This is called in place of `clip` and `step`."""

    def end_update(self) -> None:
        if self.scaler:
            self.scaler.update()
        self.zero_grad()

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    # An evaluation.

    def eval_batches(self, batches: Iterator[Loaded]) -> Iterator[Loaded]:
        """Yield the batches. The evaluator works on each while it is yielded."""
        return batches

    # What hooks read through the step.

    def gradients(self, optimizers: Sequence[Any]) -> list[Tensor]:
        """List the gradients, or this rank's shards of them."""
        return [p.grad for p in parameters_of(optimizers) if p.grad is not None]

    @property
    def loss(self) -> Tensor | None:
        own = self.own_losses
        if self._totals is None and len(own) == 1 and type(own[0][1]) is int and own[0][1]:
            return own[0][0].float()
        totals = self._loss_and_weight()
        return None if totals is None else totals[0] / totals[1].clamp(min=1e-20)

    @property
    def weight(self) -> Tensor | None:
        return None if (totals := self._loss_and_weight()) is None else totals[1]

    def _loss_and_weight(self) -> Tensor | None:
        if self._totals is None and self.own_losses:
            self._totals = weighted_totals(self.own_losses)
        return self._totals


def _warn_of(names: list[str], cause: str, fix: str) -> None:
    if names and world.current().rank == 0:
        shown = ", ".join(names[:6]) + f" and {len(names) - 6} more" * (len(names) > 6)
        _log.warning(f"{cause} {shown}, so they are not trained. {fix}")


def _unregistered(model: nn.Module, optimized: Container[int]) -> Iterator[str]:
    """Yield the trainable layers in a plain list or dict, which `parameters()` leaves out."""
    own, torchs = set(map(id, model.parameters())), vars(nn.Module())
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            is_container = type(value) in (list, tuple, dict) and name not in torchs
            root = {f"{prefix}.{name}": value} if is_container else {}
            for path, each in walk(root, lambda each: isinstance(each, list | tuple | dict)):
                found = each.parameters() if isinstance(each, nn.Module) else [each]
                trainable = [p for p in found if isinstance(p, nn.Parameter) and p.requires_grad]
                if any(id(p) not in own and id(p) not in optimized for p in trainable):
                    yield path.lstrip(".")


def _group_sizes(optimizers: Sequence[Any]) -> list[int]:
    return [len(group["params"]) for each in optimizers for group in each.param_groups]


def weighted_totals(losses: list[tuple[Tensor, Weight]]) -> Tensor:
    """Return the sum of loss times weight, and the sum of weights."""
    values = torch.stack([loss.float() for loss, _ in losses])
    weights = torch.stack(
        [torch.as_tensor(w).to(values, non_blocking=True).reshape(()) for _, w in losses]
    )
    # A mean over nothing is NaN, and counts for nothing.
    return torch.stack([(values.masked_fill(weights == 0, 0) * weights).sum(), weights.sum()])


def _gradients_zeroed_if(condition: Tensor, leaves: list[Tensor]) -> ExitStack:
    def zeroed(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not gradient.is_sparse:
            return gradient if gradient is None else torch.where(condition, 0, gradient)
        gradient = gradient.clone().coalesce()
        gradient.values().copy_(torch.where(condition, 0, gradient.values()))
        return gradient

    stack = ExitStack()
    for leaf in leaves:
        stack.enter_context(leaf.register_hook(zeroed))
    return stack


def _unscale(scaler: torch.amp.GradScaler, optimizers: Sequence[Any], device: torch.device) -> None:
    """Unscale the gradients, and have all optimizers skip the update if one's have overflowed.

    torch would step the others, with gradients that clipping has by then turned to NaN. It would
    also fail on an optimizer that has no gradients.
    """
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    per_optimizer = [optim.overflow_flags(scaler, optimizer) for optimizer in optimizers]
    if len(per_optimizer) == 1 and per_optimizer[0]:
        return
    flags = [flag.to(device) for by_device in per_optimizer for flag in by_device.values()]
    # Not the sum: the fused kernels skip only for exactly 1.
    overflowed = torch.stack([torch.zeros((), dtype=torch.float32, device=device), *flags]).amax()
    for by_device in per_optimizer:
        by_device.clear()
        by_device[device] = overflowed.clone()


def refuse_lazy(module: nn.Module) -> None:
    if lazy := [name for name, p in module.named_parameters() if nn.parameter.is_lazy(p)]:
        raise UserError(
            f"{lazy[0]} is lazy, so each rank and each resume would start it differently. "
            "Give the layer its size, or call the model once at the end of its constructor."
        )
