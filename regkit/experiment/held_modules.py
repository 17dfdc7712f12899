"""Places the modules and tensors that a task or a hook holds, and refuses untrained weights."""

import functools
import inspect
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from regkit.engine.attributes import contents
from regkit.engine.attributes.guard import PUT_IN_EVAL_MODE
from regkit.engine.holdings import holdings_of, is_metric, parameters_of, walk
from regkit.engine.modes import modes_of, set_modes
from regkit.engine.schedulers import is_optimizer
from regkit.registry.errors import UserError, is_library_file
from regkit.runtime import devices, world
from regkit.runtime.patching import patched
from regkit.runtime.torch_private.modules import BatchNorm, registered_members
from regkit.weights.shards import is_sharded
from regkit.weights.task_weights import TaskWeights, names_trained_by


def recording_train_calls(modules: list[nn.Module]) -> AbstractContextManager[None]:
    """Collect the modules on which the user's code calls `train()`.

    `training` alone cannot show that, since a new module is in train mode too.
    """
    original = nn.Module.train

    def train(module: nn.Module, mode: bool = True) -> nn.Module:
        frame: Any = inspect.currentframe()
        while frame.f_code.co_name == "train":
            frame = frame.f_back
        if mode and not is_library_file(frame.f_code.co_filename):
            modules.append(module)
        return original(module, mode)

    return patched(nn.Module, "train", train)


def place_held_modules(
    holders: dict[str, Any],
    trained: TaskWeights | None,
    place: Callable[[str, nn.Module], None],
    announce: bool = True,
    datasets: Collection[Any] = (),
    freezes_all: bool = False,
    in_train_mode: Collection[nn.Module] = (),
) -> int:
    """Move the held modules and tensors to the device, and return the frozen parameter count.

    The modules in a hook's own attributes are frozen and in eval mode, unless it has an optimizer
    for them. With `freezes_all` the task's are too, as the code of a run from 0.2.0 expects.
    Those in `in_train_mode` keep the mode that they were given.
    """
    exempt = set(map(id, [*trained.modules(), *trained.parameters()])) if trained else set()
    modes = modes_of([trained] if trained else [])
    modes += [] if freezes_all else [(each, each.training) for each in in_train_mode]
    modules: dict[str, nn.Module] = {}
    frozen: dict[str, nn.Module] = {}
    for name, part in holders.items():
        held = holdings_of(name, part, datasets)
        own = _outermost_modules(held, exempt | set(map(id, modules.values())))
        modules |= own
        if name == "task" and not freezes_all:
            optimized = _optimized_by_task(held, exempt, announce)
            exempt |= optimized
            if announce:
                _refuse_untrained(part, held, own, exempt)
            _place_tensors(held.values(), exempt - optimized)
            in_eval = [p for m in own.values() for p in _frozen_parts(m, exempt, m is part)]
        else:
            own = _frozen_for_holder(name, part, held, own)
            in_eval = list(own.values())
        frozen |= own
        for module in in_eval:
            if name == "task" and not freezes_all and not _calls_eval(part):
                for each in (e for e in module.modules() if isinstance(e, BatchNorm)):
                    vars(each)[PUT_IN_EVAL_MODE] = each.training
            module.eval()
        del held  # or it would keep the whole parameters that sharding replaces
    sizes: dict[int, int] = {}
    for path, module in frozen.items():
        sizes |= _freeze(path, module, exempt, announce)
    for path, module in modules.items():
        place(path, module)
    set_modes(modes)
    return sum(sizes.values())


def _calls_eval(task: Any) -> bool:
    """Return whether one of the task's own methods may call `eval()` after the constructor."""
    methods = set(dir(type(task))) - set(dir(nn.Module))
    return any("eval" in contents.names_in(type(task), name) for name in methods)


def _optimized_by_task(held: dict[str, Any], exempt: set[int], trains: bool) -> set[int]:
    """Return the ids of the tensors that an optimizer of the task's own trains, as in GradNorm."""
    optimizers = {path: each for path, each in held.items() if is_optimizer(each)}
    optimized = {id(p) for p in parameters_of([*optimizers.values()]) if p.requires_grad} - exempt
    if trains and optimized and world.current().size > 1:
        raise UserError(
            f"{next(iter(optimizers))} is the task's own optimizer, whose gradients are not "
            "averaged over the ranks. Run on one process, or remove it and name what it trains in "
            "the task's `trains`, with a rate of its own in optimizer.groups."
        )
    return optimized


def _frozen_for_holder(
    name: str, part: Any, held: dict[str, Any], modules: dict[str, nn.Module]
) -> dict[str, nn.Module]:
    """Return the modules in the part's own attributes, except those that a hook optimizes."""
    direct = walk({name: part}, lambda each: each is part or isinstance(each, dict | list | tuple))
    optimizers = [each for each in held.values() if name != "task" and is_optimizer(each)]
    optimized = set(map(id, parameters_of(optimizers)))
    return {
        path: each
        for path, each in direct
        if path in modules and optimized.isdisjoint(map(id, each.parameters()))
    }


def _outermost_modules(held: dict[str, Any], taken: set[int]) -> dict[str, nn.Module]:
    modules = {path: each for path, each in held.items() if isinstance(each, nn.Module)}
    inner = {id(child) for each in modules.values() for child in each.children()}
    return {path: each for path, each in modules.items() if id(each) not in inner | taken}


def _frozen_parts(module: nn.Module, exempt: set[int], is_task: bool) -> Iterator[nn.Module]:
    """Yield the outermost parts that have parameters and train none, such as a teacher."""
    parameters = set(map(id, module.parameters()))
    if parameters and not is_task and parameters.isdisjoint(exempt):
        yield module
    elif id(module) not in exempt:
        for child in module.children():
            yield from _frozen_parts(child, exempt, False)


def _refuse_untrained(
    task: Any, held: dict[str, Any], modules: dict[str, nn.Module], exempt: set[int]
) -> None:
    if isinstance(task, nn.Module):
        modules = {f"task.{name}": each for name, each in task.named_children()} | modules
    metrics = (each for each in held.values() if is_metric(each))
    settled = exempt | {id(t) for each in metrics for t in holdings_of("", each).values()}
    paths = []
    for path, each in (modules | {p: t for p, t in held.items() if isinstance(t, Tensor)}).items():
        tensors = [each] if isinstance(each, Tensor) else list(each.parameters())
        if each is not task and any(t.requires_grad and id(t) not in settled for t in tensors):
            paths.append(path.removeprefix("task."))
            settled |= set(map(id, tensors))
    if paths:
        names = (*names_trained_by(task), *paths)
        raise UserError(
            f"task.{paths[0]} wants gradients, and the task's `trains` does not name it.\n"
            f"  To train it, set this on the task:  trains = {names}\n"
            f"  To freeze it, as for a teacher, call .requires_grad_(False) on {paths[0]} in the "
            "task's constructor."
        )


def _place_tensors(held: Collection[Any], placed_later: set[int]) -> None:
    """Move plain tensors to the device as copies, so that a dataset keeps its own on the CPU."""
    device, modules = devices.current(), [each for each in held if isinstance(each, nn.Module)]
    registered = {id(t) for each in modules for t in registered_members(each).values()}
    tensors = [
        each
        for each in held
        if isinstance(each, Tensor) and each.is_cpu and id(each) not in registered
        if device.type != "cpu" and not (id(each) in placed_later or is_sharded(each))
    ]
    moved = {id(each): each.to(device) for each in tensors if not each.requires_grad}
    for each in (each for each in tensors if each.requires_grad):
        each.data = each.data.to(device)  # in place, since the task's optimizer has it
    move = functools.partial(devices.map_tensors, lambda tensor: moved.get(id(tensor), tensor))
    for owner in (each for each in held if moved and not isinstance(each, tuple | Tensor)):
        items = contents.items_of(owner) or []
        if any(isinstance(value, Tensor | tuple) for _, value in items):
            new = [(key, move(v) if isinstance(v, Tensor | tuple) else v) for key, v in items]
            contents.set_items(owner, new)
        for name, value in contents.attributes_of(owner).items():
            if id(value) in moved or type(value) is tuple:
                contents.set_attribute(owner, name, move(value))


def _freeze(path: str, module: nn.Module, exempt: set[int], announce: bool) -> dict[int, int]:
    """Freeze the parameters that are not exempt. Return their sizes by id, except a metric's."""
    own = {id(each): each for each in module.parameters() if id(each) not in exempt}
    sizes = {} if is_metric(module) else {key: each.numel() for key, each in own.items()}
    if sizes and announce and world.current().rank == 0:
        logging.getLogger(__name__).info(
            f"{path} has {sum(sizes.values()):,} parameters, which are not trained."
        )
    for parameter in own.values():
        parameter.requires_grad_(False)
    return sizes
