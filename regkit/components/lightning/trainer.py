"""What a LightningModule and a DataModule have as `self.trainer`."""

import math
from typing import Any

import torch

from regkit import dist, progress


class Trainer:
    """Before `begin_fit`, as while the data is set up or in a prediction, it knows the ranks."""

    sanity_checking = fast_dev_run = validating = testing = should_stop = False
    logger = progress_bar_callback = None
    loggers = callbacks = ()
    accumulate_grad_batches = 1
    """A step is an update, however many micro-batches it has."""

    def __init__(self, datamodule: Any) -> None:
        self.datamodule = datamodule
        self.world_size, self.num_nodes = dist.world_size(), dist.node_count()
        self.global_rank, self.local_rank = dist.rank(), dist.local_rank()
        self.num_devices, self.is_global_zero = dist.local_world_size(), dist.is_main()
        self.global_step, self.current_epoch = progress().step - 1, progress().epoch or 0

    def attach(self, model: Any) -> None:
        self.model = self.lightning_module = model
        model.trainer, model.all_gather = self, _all_gather
        if self.datamodule is not None:
            self.datamodule.trainer = self

    def begin_fit(self, run: Any, total_steps: int, train: Any, logs: Any) -> None:
        self._run, self._logs, settings = run, logs, run.trainer
        self.estimated_stepping_batches = total_steps
        self.max_steps = -1 if settings["epochs"] else total_steps
        self.max_epochs = settings["epochs"] and math.ceil(settings["epochs"])
        self.num_training_batches = math.inf
        if hasattr(type(train), "__len__"):
            self.num_training_batches = math.ceil(len(train) / settings["batch_size"])
        self.optimizers: list[Any] = []

    @property
    def training(self) -> bool:
        return hasattr(self, "_run") and not (self.validating or self.testing)

    @property
    def callback_metrics(self) -> Any:
        return self._logs.latest

    @property
    def log_dir(self) -> str:
        return str(self._run.dir)

    default_root_dir = log_dir

    def __getattr__(self, name: str) -> Any:
        hint = " Its length is self.trainer.num_training_batches." * (name == "train_dataloader")
        raise AttributeError(f"Under regkit, self.trainer has no '{name}' here.{hint}")


def _all_gather(data: Any, group: Any = None, sync_grads: bool = False) -> Any:
    """As in Lightning, several ranks add a first dimension, and one does not."""
    if isinstance(data, dict):
        return {name: _all_gather(each, group, sync_grads) for name, each in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(_all_gather(each, group, sync_grads) for each in data)
    tensor = torch.as_tensor(data, device=dist.device())
    if dist.world_size() == 1:
        return tensor
    return dist.gather_tensor((tensor if sync_grads else tensor.detach())[None])
