"""The built-in tasks."""

import operator
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from regkit import Output, UserError

IGNORED = -100


def _pair(batch: Any, task: str) -> tuple[Any, Tensor]:
    if not isinstance(batch, (tuple, list)) or len(batch) != 2 or not isinstance(batch[1], Tensor):
        parts = batch if isinstance(batch, tuple | list) else [batch]
        raise UserError(
            f"The task '{task}' takes (inputs, targets) pairs with numbers as targets, and the "
            f"dataset gives {', '.join(type(part).__name__ for part in parts)}. "
            "Return pairs from the dataset, or write a task of your own."
        )
    return batch[0], batch[1]


def logits_of(outputs: Any) -> Tensor:
    logits: Tensor = outputs if isinstance(outputs, Tensor) else outputs.logits
    return logits


def _accuracy(logits: Tensor, classes: Tensor) -> float | Tensor:
    is_plain = type(logits) is Tensor and logits.is_cpu and logits.dtype is torch.float32
    if is_plain and classes.ndim == 1 and 0 < len(classes) <= 256:
        # For a small batch, each of torch's kernels costs more than all of this.
        guesses = logits.numpy(force=True).argmax(1).tolist()
        return int(sum(map(operator.eq, guesses, classes.tolist()))) / len(guesses)
    return (logits.argmax(1) == classes).float().mean()


class _WithMetricObjects:
    def __init__(self, metrics: dict[str, Any] | None) -> None:
        self.metrics = metrics or {}

    @staticmethod
    def check_arguments(metrics: dict[str, Any] | None) -> None:
        for name, metric in (metrics or {}).items():
            if not hasattr(metric, "factory"):
                raise ValueError(f"metrics.{name} should be like {{_name_: torchmetrics:R2Score}}.")

    def _updated(self, predictions: Tensor, targets: Tensor) -> dict[str, Any]:
        for metric in self.metrics.values():
            metric.update(predictions, targets)
        return self.metrics


class Classification(_WithMetricObjects):
    """Cross-entropy and accuracy on `(inputs, labels)` batches.

    `metrics` maps names to torchmetrics-style objects, which get probabilities and labels during
    evaluation: `{auroc: {_name_: "torchmetrics:AUROC", task: multiclass, num_classes: 10}}`.
    """

    def __init__(
        self,
        label_smoothing: Annotated[float, Field(ge=0, le=1)] = 0.0,
        metrics: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(metrics)
        self.label_smoothing = label_smoothing

    def step(self, model: nn.Module, batch: Any) -> Output:
        inputs, labels = _pair(batch, "classification")
        logits = logits_of(model(inputs))
        soft = labels.is_floating_point()
        if labels.dtype != torch.int64 and not soft:
            labels = labels.long()
        loss = functional.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)
        classes = labels.argmax(1) if soft else labels
        metrics: dict[str, Any] = {"accuracy": _accuracy(logits, classes)}
        if self.metrics and not model.training:
            metrics |= self._updated(logits.float().softmax(1), classes)
        return Output(loss, None, metrics)


class Regression(_WithMetricObjects):
    """A distance, and the mean absolute error, on `(inputs, targets)` batches.

    `metrics` maps names to torchmetrics-style objects, which get predictions and targets during
    evaluation.
    """

    def __init__(
        self, loss: Literal["mse", "l1", "huber"] = "mse", metrics: dict[str, Any] | None = None
    ) -> None:
        super().__init__(metrics)
        self.distance = getattr(functional, f"{loss}_loss")

    def step(self, model: nn.Module, batch: Any) -> Output:
        inputs, targets = _pair(batch, "regression")
        predictions = model(inputs)
        predictions = predictions.to(torch.promote_types(predictions.dtype, torch.float32))
        # (N, 1) against (N,) would broadcast to (N, N) and train on nonsense.
        if predictions.squeeze().shape != targets.squeeze().shape:
            raise UserError(
                f"The model gives {list(predictions.shape)}, and the targets are "
                f"{list(targets.shape)}. Set the model's outputs to the number of targets."
            )
        predictions, targets = predictions.reshape(targets.shape), targets.to(predictions.dtype)
        metrics: dict[str, Any] = {"mae": functional.l1_loss(predictions.detach(), targets)}
        if self.metrics and not model.training:
            metrics |= self._updated(predictions, targets)
        return Output(self.distance(predictions, targets), None, metrics)


class CausalLM:
    """Next-token cross-entropy, as a mean over tokens. A target of -100 is left out.

    A batch is `(tokens, next tokens)`; or tokens alone; or a mapping with `input_ids`, and perhaps
    `labels` and `attention_mask`. The last two are shifted here.
    """

    def step(self, model: nn.Module, batch: Any) -> Output:
        if isinstance(batch, Tensor):
            logits, targets = logits_of(model(batch[:, :-1])), batch[:, 1:]
        elif isinstance(batch, Mapping) and "input_ids" in batch:
            tokens, mask = batch["input_ids"], batch.get("attention_mask")
            outputs = model(tokens) if mask is None else model(tokens, attention_mask=mask)
            labels = batch.get("labels", tokens)
            labels = labels if mask is None else labels.masked_fill(mask == 0, IGNORED)
            logits, targets = logits_of(outputs)[:, :-1], labels[:, 1:]
        else:
            tokens, targets = _pair(batch, "causal-lm")
            logits = logits_of(model(tokens))
        count = (targets != IGNORED).sum()
        total = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        return Output(total / count.clamp(min=1), count)


class OwnLoss:
    """Calls `model(**batch)` and takes its `loss`, as transformers' Trainer does.

    With a label for each token, the loss is weighted by those that count. With a class for each
    sample, accuracy is logged too.
    """

    def step(self, model: Any, batch: Any) -> Output:
        if not isinstance(batch, Mapping) or "labels" not in batch:
            raise UserError("The task 'hf' takes batches that are mappings, with 'labels' in them.")
        outputs, labels = model(**batch), batch["labels"]
        if getattr(outputs, "loss", None) is None:
            raise UserError("The model gave no loss. Choose an Auto class that has a head.")
        if labels.is_floating_point():
            return Output(outputs.loss)
        if labels.ndim == 1:
            accuracy = (outputs.logits.argmax(1) == labels).float().mean()
            return Output(outputs.loss, None, {"accuracy": accuracy})
        predicts_next = model.can_generate() and not model.config.is_encoder_decoder
        count = (labels[:, int(predicts_next) :] != IGNORED).sum()
        return Output(outputs.loss.masked_fill(count == 0, 0), count)
