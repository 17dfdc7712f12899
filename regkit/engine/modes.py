"""Switches between training and evaluation through the user's own `train()` and `eval()`.

Those methods may write to weights, as loralib's and schedulefree's do, and going back rounds. So
their writes are recorded and undone, and an evaluation leaves every weight as it found it.
"""

import copy
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from regkit.engine.holdings import has_methods, is_metric, parameters_of
from regkit.runtime import collectives, world
from regkit.runtime.torch_private import dispatch
from regkit.runtime.torch_private.modules import persistent_buffers
from regkit.weights.modules import saved_buffers
from regkit.weights.shards import is_sharded

Modes = list[tuple[nn.Module, bool]]
"""Submodules with their `training`, each before its children."""


def has_modes(optimizer: Any) -> bool:
    return has_methods(optimizer, "train", "eval")


def to_train_mode(model: nn.Module, announce: bool) -> None:
    """Switch to train mode before the first step. A frozen submodule in eval mode stays there."""
    in_eval = {name: part for name, part in model.named_modules() if not part.training}
    outermost = [name for name in in_eval if not name or name.rpartition(".")[0] not in in_eval]
    # The parts of a model that came in eval mode as a whole have not been singled out.
    kept = [name for name in outermost if name and _is_frozen(in_eval[name])]
    # `freeze` sets this.
    kept += [name for name, part in in_eval.items() if vars(part).get("stays_in_eval_mode")]
    model.train()
    for name in kept:
        if in_eval[name].training:
            in_eval[name].eval()
    switched = [name for name in outermost if in_eval[name].training]
    if switched and announce and world.current().rank == 0:
        shown = ", ".join(name or "the whole model" for name in switched[:6])
        shown += ", ..." * (len(switched) > 6)
        logging.getLogger(__name__).info(
            f"Built in eval mode, and switched to train mode: {shown}. "
            "Only a frozen submodule stays in eval mode; to keep another, override train()."
        )


def _is_frozen(module: nn.Module) -> bool:
    tensors = [*module.parameters(), *module.buffers()]
    return bool(tensors) and not any(each.requires_grad for each in tensors)


def modes_of(modules: Iterable[nn.Module]) -> Modes:
    return [(part, part.training) for module in modules for part in module.modules()]


def _switch(modes: Modes) -> None:
    for part, training in modes:
        if part.training != training:
            part.train() if training else part.eval()
    for part, training in modes:  # a submodule with two parents may have been switched again
        part.training = training


def set_modes(modes: Modes) -> None:
    """Set the modes and undo their writes, since the weights were saved in these modes already."""
    writes = _Writes.of_modules(modes)
    with writes.recorded():
        _switch(modes)
    writes.undo()


@contextmanager
def in_eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Put the modules that a task holds in eval mode for the block, as the model is."""
    modes = modes_of(each for each in modules if not is_metric(each))
    set_modes([(part, False) for part, _ in modes])
    try:
        yield
    finally:
        set_modes(modes)


class _Writes(dispatch.TorchDispatchMode):
    """Copies a tensor just before it is written, so that what is not written costs nothing."""

    def __init__(self, parameters: list[Any], is_needed: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_needed = is_needed
        self._parameters = (
            [p for p in parameters if (p.is_cpu or p.is_cuda) and not is_sharded(p)]
            if is_needed
            else []
        )
        self._written: list[tuple[Tensor, Tensor]] = []
        self._replaced: list[tuple[Tensor, Tensor]] = []

    @classmethod
    def of_modules(cls, modes: Modes) -> "_Writes":
        parameters = [p for part, _ in modes for p in part.parameters(recurse=False)]
        methods = {(type(part).train, type(part).eval) for part, _ in modes}
        return cls(parameters, bool(methods - {(nn.Module.train, nn.Module.eval)}))

    @property
    def has_any(self) -> bool:
        return bool(self._written or self._replaced)

    @contextmanager
    def recorded(self) -> Iterator[None]:
        if not self.is_needed:
            yield
            return
        before = [(p, p.data) for p in self._parameters]  # `p.data = ...` passes no dispatcher
        with self:
            yield
        self._replaced += [(p, data) for p, data in before if p.data_ptr() != data.data_ptr()]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._written += [(each, each.clone()) for each in dispatch.written_by(func, args, kwargs)]
        return func(*args, **kwargs)

    @torch.no_grad()
    def undo(self) -> None:
        while self._replaced:
            parameter, data = self._replaced.pop()
            parameter.data = data
        while self._written:
            tensor, before = self._written.pop()
            if tensor.shape == before.shape:
                tensor.copy_(before)


class EvalMode:
    """Switches the modules and optimizers to eval mode for one evaluation and its hooks."""

    def __init__(self, modules: list[nn.Module], optimizers: list[Any]) -> None:
        self._modules, self._training_modes = modules, modes_of(modules)
        self._optimizers = list(filter(has_modes, optimizers))
        self.swaps_weights = bool(self._optimizers)
        self._by_optimizers = _Writes(parameters_of(self._optimizers), self.swaps_weights)
        self._by_modules = _Writes.of_modules(self._training_modes)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with self._by_optimizers.recorded():
            for optimizer in self._optimizers:
                optimizer.eval()
        with self._by_modules.recorded():
            for module in self._modules:
                module.eval()
        try:
            with _main_ranks_buffers(self._modules):
                yield
        finally:
            self._leave_modules()
            with self._by_optimizers.recorded():
                for optimizer in self._optimizers:
                    optimizer.train()
            self._by_optimizers.undo()

    def _leave_modules(self) -> None:
        with self._by_modules.recorded():
            _switch(self._training_modes)
        self._by_modules.undo()

    @contextmanager
    def _modules_as_in_training(self) -> Iterator[None]:
        modes = modes_of(self._modules)
        self._leave_modules()
        yield
        with self._by_modules.recorded():
            _switch(modes)

    def refresh(self) -> None:
        """Have the modules' own `eval()` recompute what it derives from the weights."""
        if self._by_modules.is_needed:
            with self._modules_as_in_training():
                pass

    @contextmanager
    def for_saving(self) -> Iterator[None]:
        """Undo what `eval()` has merged, for the block, or a loaded model would merge it again."""
        with self._modules_as_in_training() if self._by_modules.has_any else nullcontext():
            yield


@contextmanager
def _main_ranks_buffers(modules: list[nn.Module]) -> Iterator[None]:
    """Give every rank the main rank's buffers, which get exported, for the block."""
    if world.current().size == 1:
        yield
        return
    buffers = [each for module in modules for each in saved_buffers(module).values()]
    dense = [each for each in buffers if each.layout is torch.strided]
    own = [each.clone() for each in dense]
    collectives.broadcast_tensors(dense)
    differing = [
        (b, mine, b.clone()) for b, mine in zip(dense, own, strict=True) if not b.equal(mine)
    ]
    del own
    yield
    for buffer, mine, shared in differing:
        if buffer.equal(shared):  # or else a hook has changed it on purpose
            buffer.copy_(mine)


@contextmanager
def forward_side_effects_undone(modules: list[nn.Module]) -> Iterator[None]:
    """Undo the block's writes to buffers, and to an embedding with `max_norm`.

    Even in eval mode, such an embedding and a quantization observer write in their forward pass.
    """
    parts: list[Any] = [part for part, _ in modes_of(modules) if not is_metric(part)]
    saved = [(part, n, b, b.clone()) for part in parts for n, b in persistent_buffers(part)]
    renormed = [p for p in parts if getattr(p, "max_norm", None) and hasattr(p, "embedding_dim")]
    saved += [(part, "weight", part.weight, part.weight.detach().clone()) for part in renormed]
    # A non-persistent buffer may be a cache, which is left alone once it has been replaced.
    kept = {id(tensor) for _, _, tensor, _ in saved}
    others = [b for part in parts for b in part.buffers(recurse=False) if id(b) not in kept]
    copies = [(each, each.clone()) for each in others if _is_plain(each)]
    yield
    for tensor, before in copies:
        if tensor.shape == before.shape:
            tensor.copy_(before)
    for part, name, tensor, before in saved:
        if tensor.shape != before.shape:
            tensor.resize_(before.shape)
        if getattr(part, name) is not tensor:
            setattr(part, name, tensor)
        tensor.detach().copy_(before)


@contextmanager
def metric_updates_undone(objects: list[Any]) -> Iterator[None]:
    # Their methods stay, as torchmetrics binds some to the object.
    held = [{n: v for n, v in vars(each).items() if not callable(v)} for each in objects]
    before = copy.deepcopy(held)
    yield
    for each, state in zip(objects, before, strict=True):
        vars(each).update(state)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.is_contiguous() and not tensor.is_inference()
