"""The built-in tasks."""

import functools
import inspect
import logging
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


def _inputs(batch: Any) -> Any:
    """Of a batch that may have no targets."""
    return batch[0] if type(batch) in (tuple, list) and len(batch) <= 2 else batch


def _class_columns(logits: Tensor, classes: list[Any] | None) -> dict[str, Any]:
    """`prediction`, and `probability/<class>` for each."""
    scores = logits.float().softmax(1).cpu()
    names = list(map(str, classes or ()))
    names += map(str, range(len(names), scores.shape[1]))
    if len(set(names)) < len(names):  # as ImageNet's two cranes
        names = [f"{name} ({i})" if names.count(name) > 1 else name for i, name in enumerate(names)]
    chosen: Any = logits.argmax(1)
    if chosen.ndim == 1 and names != list(map(str, range(len(names)))):
        chosen = [names[number] for number in chosen.tolist()]
    columns = zip(names, scores.unbind(1), strict=False)
    return {"prediction": chosen} | {f"probability/{name}": each for name, each in columns}


def logits_of(outputs: Any) -> Tensor:
    logits: Tensor = outputs if isinstance(outputs, Tensor) else outputs.logits
    return logits


def _accuracy(logits: Tensor, classes: Tensor) -> tuple[float | Tensor, int | Tensor]:
    """Over the labels that are not ignored, and their number."""
    is_plain = type(logits) is Tensor and logits.is_cpu and logits.dtype is torch.float32
    if is_plain and classes.ndim == 1 and len(classes) <= 256:
        # For a small batch, each of torch's kernels costs more than all of this.
        guesses, labels = logits.numpy(force=True).argmax(1).tolist(), classes.tolist()
        number = len(labels) - labels.count(IGNORED)
        return int(sum(map(operator.eq, guesses, labels))) / max(number, 1), number
    count = (classes != IGNORED).sum()
    # On the CPU a number, because a step's weights are summed more exactly as numbers.
    is_readable = type(count) is Tensor and count.is_cpu
    accuracy = (logits.argmax(1) == classes).sum() / count.clamp(min=1)
    return accuracy, int(count) if is_readable else count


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
    """Cross-entropy and accuracy on `(inputs, labels)` batches. A label of -100 is left out.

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
        accuracy, count = _accuracy(logits, classes)
        metrics: dict[str, Any] = {"accuracy": accuracy}
        if self.metrics and not model.training and count:
            scores = logits.float().softmax(1)
            if count < classes.numel():
                scores, classes = (
                    scores.movedim(1, -1)[classes != IGNORED],
                    classes[classes != IGNORED],
                )
            metrics |= self._updated(scores, classes)
        # torch's cross-entropy gives an ignored label a gradient of 0, even if all are ignored.
        return Output(loss, count, metrics, finite_when_empty=True)

    def predict(self, model: nn.Module, batch: Any, classes: list[Any] | None = None) -> Any:
        return _class_columns(logits_of(model(_inputs(batch))), classes)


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


class CausalLM:
    """Next-token cross-entropy, as a mean over tokens. A target of -100 is left out.

    A batch is `(tokens, next tokens)`; or tokens alone; or a mapping with `input_ids`, and perhaps
    `labels`, `attention_mask`, `position_ids` and `token_type_ids`. The last two kinds of batch are
    shifted here. An `aux_loss` in the model's output, as a mixture of experts has, is added.
    """

    def step(self, model: nn.Module, batch: Any) -> Output:
        if _setting(model, "is_encoder_decoder"):
            raise UserError("causal-lm would show an encoder-decoder its targets. Use task=hf.")
        if isinstance(batch, Tensor):
            outputs, targets = model(batch[:, :-1]), batch[:, 1:]
            logits = logits_of(outputs)
        elif isinstance(batch, Mapping) and "input_ids" in batch:
            tokens, mask = batch["input_ids"], batch.get("attention_mask")
            outputs = model(tokens, **_further_inputs(model, batch))
            labels = batch.get("labels", tokens)
            labels = labels if mask is None else labels.masked_fill(mask == 0, IGNORED)
            logits, targets = logits_of(outputs)[:, :-1], labels[:, 1:]
        else:
            tokens, targets = _pair(batch, "causal-lm")
            logits = logits_of(outputs := model(tokens))
        count = (targets != IGNORED).sum()
        total = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        loss, auxiliary = total / count.clamp(min=1), getattr(outputs, "aux_loss", None)
        if not isinstance(auxiliary, Tensor):
            return Output(loss, count, finite_when_empty=True)
        stated = (_setting(model, name) for name in ("router_aux_loss_coef", "aux_loss_coef"))
        share = next((each for each in stated if each is not None), 1)
        return Output(loss + share * auxiliary, count, {"aux_loss": auxiliary})


def _setting(model: Any, name: str) -> Any:
    """Of a transformers model's config."""
    config = getattr(model, "config", None)
    return getattr(config, name, getattr(getattr(config, "text_config", None), name, None))


def _further_inputs(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    names = [name for name in ("position_ids", "token_type_ids") if batch.get(name) is not None]
    taken = inspect.signature(model.forward).parameters if names else {}
    if not any(each.kind is each.VAR_KEYWORD for each in taken.values()):
        for name in [name for name in names if name not in taken]:
            names.remove(name)
            _warn_once(f"The batch has {name}, which the model's forward does not take.")
    return {name: batch[name] for name in ("attention_mask", *names) if batch.get(name) is not None}


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def _split_at_prompt(batch: Mapping[str, Any], config: Any) -> Mapping[str, Any]:
    """A row for a decoder alone holds its answer, which an encoder would then simply read.

    Such a row keeps its prompt as the input, and its labels move to the front. All shapes stay,
    so nothing is read from the device.
    """
    tokens, labels = batch.get("input_ids"), batch["labels"]
    if tokens is None or tokens.shape != labels.shape:
        return batch
    is_ignored, places = labels == IGNORED, torch.arange(labels.shape[1], device=labels.device)
    has_answer = (is_ignored | (labels == tokens)).all(1, keepdim=True) & ~is_ignored.all(1, True)
    lengths = is_ignored.cumprod(1).sum(1, keepdim=True) * has_answer
    moved = functional.pad(labels, (0, len(places)), value=IGNORED).gather(1, places + lengths)
    is_cut = (lengths > 0) & (places >= lengths)
    mask = batch.get("attention_mask", torch.ones_like(tokens)).masked_fill(is_cut, 0)
    tokens = tokens.masked_fill(is_cut, config.pad_token_id or 0)
    if isinstance(config.eos_token_id, int):  # as its tokenizer ends an input
        is_end = is_cut & (places == lengths)
        tokens, mask = tokens.masked_fill(is_end, config.eos_token_id), mask.masked_fill(is_end, 1)
    return {**batch, "input_ids": tokens, "attention_mask": mask, "labels": moved}


class OwnLoss:
    """Calls `model(**batch)` and takes its `loss`, as transformers' Trainer does.

    With a label for each token, the loss is weighted by those that count. With a class for each
    sample, accuracy is logged too.
    """

    def step(self, model: Any, batch: Any) -> Output:
        if not isinstance(batch, Mapping) or "labels" not in batch:
            raise UserError("The task 'hf' takes batches that are mappings, with 'labels' in them.")
        if _setting(model, "is_encoder_decoder") and batch["labels"].ndim == 2:
            batch = _split_at_prompt(batch, model.config)
        outputs, labels = model(**batch), batch["labels"]
        if getattr(outputs, "loss", None) is None:
            raise UserError("The model gave no loss. Choose an Auto class that has a head.")
        if labels.is_floating_point():
            return Output(outputs.loss)
        if labels.ndim == 1:
            accuracy, number = _accuracy(outputs.logits, labels)
            return Output(outputs.loss, number, {"accuracy": accuracy})
        predicts_next = model.can_generate() and not model.config.is_encoder_decoder
        count = (labels[:, int(predicts_next) :] != IGNORED).sum()
        return Output(outputs.loss.masked_fill(count == 0, 0), count)

    def predict(self, model: Any, batch: Any, classes: list[Any] | None = None) -> Any:
        logits = model(**{name: each for name, each in batch.items() if name != "labels"}).logits
        is_choice = logits.ndim == 2 and logits.shape[1] > 1 and classes
        return _class_columns(logits, classes) if is_choice else logits
