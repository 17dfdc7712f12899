"""Finds what a LightningModule, a DataModule or a DataLoader asks for, and does not get."""

import re
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset, RandomSampler, SequentialSampler

_OWN_HOOKS = {
    *("backward", "optimizer_step", "optimizer_zero_grad", "transfer_batch_to_device"),
    *("configure_callbacks", "configure_gradient_clipping", "configure_model", "prepare_data"),
    *(f"{split}_dataloader" for split in ("train", "val", "test", "predict")),
    *("state_dict", "load_state_dict"),
}
CHANGES_THE_RESULT = re.compile(
    r"(\.backward|optimizer_step|optimizer_zero_grad|gradient_clipping|configure_model) is never"
    r"|the loader's (?!Distributed)\w*Sampler is not used"
)
"""Matches the notes below that say so."""
_INSTEAD = {
    "configure_callbacks": "hooks",
    "configure_gradient_clipping": "trainer.clip_grad_norm",
    "on_before_optimizer_step": "a hook's before_update",
    "on_save_checkpoint": "get_extra_state",
    "on_load_checkpoint": "set_extra_state",
    "train_dataloader": "data.train",
}


def is_lightnings(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    return package in ("lightning", "pytorch_lightning", "lightning_fabric", "torch", "builtins")


def overrides(part: Any, name: str) -> bool:
    return any(name in vars(kind) and not is_lightnings(kind) for kind in type(part).__mro__)


def unsupported_hooks(part: Any, called: set[str]) -> Iterator[str]:
    known = {name for kind in type(part).__mro__ if is_lightnings(kind) for name in vars(kind)}
    for name in sorted(known - called):
        if (name.startswith("on_") or name in _OWN_HOOKS) and overrides(part, name):
            instead = f" Use {_INSTEAD[name]}." if name in _INSTEAD else ""
            yield f"{type(part).__name__}.{name} is never called.{instead}"


def unsupported_settings(key: str, loader: Any, config: dict[str, Any]) -> Iterator[str]:
    """Lightning's batch size is one rank's, and regkit's a whole step's."""
    is_train, sampler, trainer = key == "data.train", loader.sampler, config["trainer"]
    shuffles = config["data"]["sampler"]["_name_"] == "shuffle"
    if type(loader.batch_sampler) is not BatchSampler:
        sampler = loader.batch_sampler
    elif is_train and loader.batch_size not in (trainer["batch_size"], trainer["micro_batch_size"]):
        yield (
            f"{key}: the loader's batch_size of {loader.batch_size} is not used. A step has "
            f"trainer.batch_size={trainer['batch_size']} samples, over all processes."
        )
    is_usual = type(sampler) in (RandomSampler, SequentialSampler)
    is_usual = is_usual and len(sampler) == len(loader.dataset)
    if isinstance(loader.dataset, IterableDataset):
        pass
    elif not is_usual or getattr(sampler, "replacement", False):
        fix = "data.sampler chooses the samples." if is_train else "Each sample counts once."
        yield f"{key}: the loader's {type(sampler).__name__} is not used. {fix}"
    elif is_train and shuffles and type(sampler) is SequentialSampler:
        yield f"{key}: the loader does not shuffle, and data.sampler does."
    if loader.drop_last:
        rest = "The next epoch fills up the last step." if is_train else "Each sample counts once."
        yield f"{key}: the loader's drop_last is not used. {rest}"
    if loader.worker_init_fn:
        yield f"{key}: the loader's worker_init_fn is never called. regkit seeds each batch."
    if is_train and loader.num_workers and not trainer["workers"]:
        yield f"{key}: the loader's num_workers is not used. Set trainer.workers."
