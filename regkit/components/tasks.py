"""The tasks `classification` and `regression`, and what other built-in tasks share with them."""

import inspect
import operator
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional

from regkit import Output, UserError

IGNORED = -100
_LABEL_KEYS = ("labels", "label")


def as_pair(batch: Any, task: str) -> tuple[Any, Tensor]:
    if not isinstance(batch, (tuple, list)) or len(batch) != 2 or not isinstance(batch[1], Tensor):
        parts = batch if isinstance(batch, tuple | list) else [batch]
        raise UserError(
            f"The task '{task}' takes (inputs, targets) pairs with numbers as targets, and the "
            f"dataset gives {', '.join(type(part).__name__ for part in parts)}. "
            "Return pairs from the dataset, or write a task of your own."
        )
    return batch[0], batch[1]


def _inputs(batch: Any) -> Any:
    """Return the inputs of a batch that may have no targets."""
    return batch[0] if type(batch) in (tuple, list) and len(batch) <= 2 else batch


def taken_by(model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `inputs` that the model's `forward` takes by name."""
    try:
        taken = inspect.signature(model.forward).parameters
    except ValueError:  # a traced model has its arguments in a schema
        names = {each.name for each in model.forward.schema.arguments}  # type: ignore[attr-defined]
        return {name: each for name, each in inputs.items() if name in names}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    return {name: each for name, each in inputs.items() if takes_any or name in taken}


def _call_with_mapping(model: nn.Module, batch: Mapping[str, Any]) -> Any:
    """Call the model by keyword, as transformers needs, or with the mapping if no name fits."""
    inputs = {name: each for name, each in batch.items() if name not in _LABEL_KEYS}
    named = taken_by(model, inputs)
    return model(**named) if named else model(inputs)


def _logits_for_mapping(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """Return the logits with the classes on dimension 1. transformers has them last."""
    outputs = _call_with_mapping(model, batch)
    is_by_token = not isinstance(outputs, Tensor) and outputs.logits.ndim == 3
    return logits_of(outputs).movedim(2, 1) if is_by_token else logits_of(outputs)


def _labels_in(batch: Mapping[str, Any]) -> Tensor:
    labels = next((batch[name] for name in _LABEL_KEYS if name in batch), None)
    if not isinstance(labels, Tensor):
        raise UserError(
            f"The task 'classification' needs numbers under 'labels' or 'label', and the batch has "
            f"{', '.join(map(str, batch))}. Rename that key, or return (inputs, labels) pairs."
        )
    return labels


def class_columns(logits: Tensor, classes: list[Any] | None) -> dict[str, Any]:
    """Return the columns `prediction` and, for each class, `probability/<class>`."""
    scores = logits.float().softmax(1).cpu()
    names = list(map(str, classes or ()))
    names += map(str, range(len(names), scores.shape[1]))
    if len(set(names)) < len(names):  # ImageNet has two classes named crane
        names = [f"{name} ({i})" if names.count(name) > 1 else name for i, name in enumerate(names)]
    chosen: Any = logits.argmax(1)
    if chosen.ndim == 1 and names != list(map(str, range(len(names)))):
        chosen = [names[number] for number in chosen.tolist()]
    columns = zip(names, scores.unbind(1), strict=False)
    return {"prediction": chosen} | {f"probability/{name}": each for name, each in columns}


def logits_of(outputs: Any) -> Tensor:
    logits: Tensor = outputs if isinstance(outputs, Tensor) else outputs.logits
    return logits


def accuracy_of(logits: Tensor, classes: Tensor) -> tuple[float | Tensor, int | Tensor]:
    """Return the accuracy over the labels that are not ignored, and their number."""
    is_plain = type(logits) is Tensor and logits.is_cpu and logits.dtype is torch.float32
    if is_plain and classes.ndim == 1 and len(classes) <= 256:
        # For a small batch, each of torch's kernels costs more than all of this.
        guesses, labels = logits.numpy(force=True).argmax(1).tolist(), classes.tolist()
        number = len(labels) - labels.count(IGNORED)
        return int(sum(map(operator.eq, guesses, labels))) / max(number, 1), number
    count = (classes != IGNORED).sum()
    # On the CPU, return an int: a step's weights add up more exactly as Python numbers.
    is_readable = type(count) is Tensor and count.is_cpu
    accuracy = (logits.argmax(1) == classes).sum() / count.clamp(min=1)
    return accuracy, int(count) if is_readable else count


class WithMetricObjects:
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

    def _updated_with_classes(self, logits: Tensor, classes: Tensor) -> dict[str, Any]:
        """Update the metrics with probabilities. The classes are on dimension 1 of `logits`."""
        scores, counts = logits.float().softmax(1), classes != IGNORED
        if not counts.all():
            scores, classes = scores.movedim(1, -1)[counts], classes[counts]
        if not len(classes):
            return {}
        for metric in self.metrics.values():
            # torchmetrics' `task: binary` takes the second class's probability alone.
            is_binary = type(metric).__name__.startswith("Binary") and scores.shape[1] == 2
            is_binary &= type(metric).__module__.startswith("torchmetrics.")
            metric.update(scores[:, 1] if is_binary else scores, classes)
        return self.metrics


class Classification(WithMetricObjects):
    """Cross-entropy and accuracy on `(inputs, labels)` batches. A label of -100 is left out.

    The classes are on dimension 1 of the logits, also with a label for each position. A batch may
    also be a mapping with `labels`, whose other entries go to the model by name. `metrics` maps
    names to torchmetrics-style objects, which get probabilities and labels during evaluation:
    `{auroc: {_name_: "torchmetrics:AUROC", task: multiclass, num_classes: 10}}`. A binary metric
    gets the second class's probability. `class_weights` has each class's weight in the loss, in the
    order of their labels.
    """

    def __init__(
        self,
        label_smoothing: Annotated[float, Field(ge=0, le=1)] = 0.0,
        metrics: dict[str, Any] | None = None,
        class_weights: list[NonNegativeFloat] | None = None,
    ) -> None:
        super().__init__(metrics)
        if label_smoothing and 0 in (class_weights or ()):
            raise UserError(
                "With task.label_smoothing, samples of a class whose weight is 0 would still add "
                "to the loss. Give them the label -100 instead."
            )
        self.label_smoothing = label_smoothing
        self.class_weights = None if class_weights is None else torch.tensor(class_weights).float()

    def step(self, model: nn.Module, batch: Any) -> Output:
        if type(batch) is not list and isinstance(batch, Mapping):
            labels, logits = _labels_in(batch), _logits_for_mapping(model, batch)
        else:
            inputs, labels = as_pair(batch, "classification")
            logits = logits_of(model(inputs))
        soft = labels.is_floating_point()
        if labels.dtype != torch.int64 and not soft:
            labels = labels.long()
        if logits.ndim > 2 and labels.shape == logits.shape[:-1] != logits[:, 0].shape:
            raise UserError(
                f"The logits have the shape {list(logits.shape)} and the labels "
                f"{list(labels.shape)}. The task 'classification' needs the classes on dimension "
                "1, so let the model return logits.movedim(-1, 1)."
            )
        if (weights := self.class_weights) is not None and len(weights) != logits.shape[1]:
            raise UserError(
                f"task.class_weights has {len(weights)} weights, and the model scores "
                f"{logits.shape[1]} classes. Give one for each."
            )
        scores = logits if weights is None else logits.to(weights.dtype)
        targets = labels
        if scores.ndim > 2 and labels.shape == scores[:, 0].shape:
            # On a GPU, the kernel for a label at each position is not deterministic.
            scores, targets = scores.movedim(1, -1).flatten(0, -2), labels.flatten()
        loss = functional.cross_entropy(
            scores, targets, weights, label_smoothing=self.label_smoothing
        )
        classes = labels.argmax(1) if soft else labels
        accuracy, count = accuracy_of(logits, classes)
        metrics: dict[str, Any] = {"accuracy": accuracy}
        if self.metrics and not model.training:
            metrics |= self._updated_with_classes(logits, classes)
        if weights is not None and not soft:  # torch has divided by the labels' total weight
            metrics["accuracy"] = accuracy, count
            count = (weights[labels.clamp(min=0)] * (labels != IGNORED)).sum()
        # torch's cross-entropy gives an ignored label a gradient of 0, even if all are ignored.
        return Output(loss, count, metrics, finite_when_empty=True)

    def predict(self, model: nn.Module, batch: Any, classes: list[Any] | None = None) -> Any:
        if isinstance(batch, Mapping):
            return class_columns(_logits_for_mapping(model, batch), classes)
        return class_columns(logits_of(model(_inputs(batch))), classes)


class Regression(WithMetricObjects):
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
        inputs, targets = as_pair(batch, "regression")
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

    def predict(
        self, model: nn.Module, batch: Any, target_scales: Mapping[str, Any] | None = None
    ) -> Any:
        values = model(_inputs(batch))
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        values = values.squeeze(1) if values.shape[1:] == (1,) else values
        if not target_scales:
            return values
        columns = values.reshape(len(values), len(target_scales)).cpu().unbind(1)
        return {
            f"prediction/{name}" if len(columns) > 1 else "prediction": column
            if (offset, scale) == (0, 1)
            else column.double() * scale + offset
            for column, (name, (offset, scale)) in zip(columns, target_scales.items(), strict=True)
        }
