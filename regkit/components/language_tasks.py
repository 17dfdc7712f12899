"""The tasks for language models and for transformers' own losses."""

import functools
import inspect
import zlib
from collections.abc import Mapping
from typing import Annotated, Any
from weakref import WeakSet

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from regkit import Output, UserError
from regkit.components.hf.attention_checks import check_causality, check_isolation
from regkit.components.hf.generation import REFERENCES, ExactMatch, Generation, update_with_texts
from regkit.components.hf.model import padded_by_regkit
from regkit.components.hf.packed_rows import as_model_needs
from regkit.components.tasks import (
    IGNORED,
    WithMetricObjects,
    accuracy_of,
    as_pair,
    class_columns,
    logits_of,
    taken_by,
)
from regkit.runtime import active
from regkit.runtime.torch_private.modules import is_compiled

_NEEDS_ENCODER = (
    "The dataset 'text-pairs' and the task 'seq2seq' need an encoder-decoder, such as T5 with "
    "model.auto=seq2seq-lm. For a decoder alone, use the dataset 'completions' and task=causal-lm."
)
_not_copying: WeakSet[nn.Module] = WeakSet()


class CausalLM:
    """Next-token cross-entropy, as a mean over tokens. A target of -100 is left out.

    A batch is `(tokens, next tokens)`; or tokens alone; or a mapping with `input_ids`, and perhaps
    `labels`, `attention_mask`, `position_ids` and `token_type_ids`. The last two kinds of batch are
    shifted here. An `aux_loss` in the model's output, as a mixture of experts has, is added, times
    the config's coefficient. For samples with a prompt, a prediction is generated text, with the
    options in `generate`. A transformers model computes logits only at the positions where some row
    has a label. Set `all_logits` if a forward hook of yours needs the others.
    """

    def __init__(
        self,
        generate: dict[str, Any] | None = None,
        all_logits: bool = False,
        *,
        run_tokenizer: Any = None,
    ) -> None:
        self._generation, self._all_logits = Generation(generate, run_tokenizer), all_logits
        self._has_trained = active.is_rebuilding()

    check_arguments = staticmethod(Generation.check_arguments)

    def step(self, model: nn.Module, batch: Any) -> Output:
        if _setting(model, "is_encoder_decoder"):
            raise UserError(
                "causal-lm would show an encoder-decoder its targets. Use task=seq2seq."
            )
        if not self._has_trained:
            check_causality(model, batch)
        if isinstance(batch, Tensor):
            outputs, targets = model(batch[:, :-1]), batch[:, 1:]
            logits = logits_of(outputs)
        elif isinstance(batch, Mapping) and "input_ids" in batch:
            if REFERENCES in batch:
                raise UserError(_NEEDS_ENCODER)
            check_isolation(model, batch)
            batch = as_model_needs(model, batch)
            tokens, mask = batch["input_ids"], batch.get("attention_mask")
            labels = batch.get("labels", tokens)
            labels = labels if mask is None else labels.masked_fill(mask == 0, IGNORED)
            # The last position has no target. Slicing it off would copy all the logits.
            targets = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
            # Otherwise left padding would predict the first token, and only in a padded batch.
            targets = targets if mask is None else targets.masked_fill(mask == 0, IGNORED)
            inputs = self._further_inputs(model, batch)
            if not self._all_logits and _can_skip_logits(model, batch):
                is_labelled = (targets != IGNORED).any(0)
                is_labelled[-1:] |= ~is_labelled.any()  # so that the backward pass is as usual
                inputs["logits_to_keep"] = kept = is_labelled.nonzero()[:, 0]
                targets = targets[:, kept]
            logits = logits_of(outputs := model(tokens, **inputs))
        else:
            tokens, targets = as_pair(batch, "causal-lm")
            logits = logits_of(outputs := model(tokens))
        count = (targets != IGNORED).sum()
        total = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        loss, auxiliary = total / count.clamp(min=1), getattr(outputs, "aux_loss", None)
        if not isinstance(auxiliary, Tensor):
            return Output(loss, count, finite_when_empty=True)
        stated = (_setting(model, name) for name in ("router_aux_loss_coef", "aux_loss_coef"))
        share = next((each for each in stated if each is not None), 1)
        return Output(loss + share * auxiliary, count, {"aux_loss": auxiliary})

    def predict(self, model: nn.Module, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            tokens = batch if isinstance(batch, Tensor) else batch[0]
            return {"output": logits_of(model(tokens))}
        if _has_prompts(batch):
            return self._generation.continue_prompts(model, batch)
        inputs = as_model_needs(model, batch)
        logits = logits_of(model(inputs["input_ids"], **self._further_inputs(model, inputs)))
        return {
            "output": logits.unflatten(1, batch["input_ids"].shape)[0]
            if inputs is not batch
            else logits
        }

    def _further_inputs(self, model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
        mask = batch.get("attention_mask")
        given = {
            n: batch[n] for n in ("position_ids", "token_type_ids") if batch.get(n) is not None
        }
        # With a cache, transformers lets the documents of a packed row attend to each other.
        optional = given | ({"use_cache": False} if _setting(model, "use_cache") else {})
        taken = taken_by(model, optional) if optional else {}
        for name in () if self._has_trained else given.keys() - taken:
            if not _has_default_values(name, given[name], mask):
                raise UserError(
                    f"The batch has {name}, which {type(model).__name__}.forward does not take. "
                    f"Give it an argument `{name}`, or leave them out of the samples."
                )
        if mask is None or taken_by(model, {"attention_mask": mask}):
            return taken if mask is None else {"attention_mask": mask} | taken
        if type(mask) is Tensor and (mask[:, 1:] > mask[:, :-1]).any():
            raise UserError(
                f"The batch is padded on the left, and {type(model).__name__}.forward takes no "
                "attention_mask. Give it that argument, or pad on the right."
            )
        return taken  # a causal model's tokens do not see the padding after them


def _can_skip_logits(model: nn.Module, batch: Mapping[str, Any]) -> bool:
    """Return whether the model takes `logits_to_keep`, and their varying shape costs nothing.

    Finding the positions waits for the device, as transformers does for a mask or for positions.
    """
    tokens, bare = batch["input_ids"], getattr(model, "get_base_model", lambda: model)()
    if "labels" not in batch or not batch.keys() & {"attention_mask", "position_ids"}:
        return False
    is_eager = type(tokens) is Tensor and tokens.device.type not in ("xla", "meta")
    is_eager = is_eager and not (is_compiled(model) or is_compiled(bare) or any(active.sizing))
    return is_eager and _takes_positions(type(bare).forward)


@functools.cache
def _takes_positions(forward: Any) -> bool:
    argument = inspect.signature(forward).parameters.get("logits_to_keep")
    is_transformers = getattr(forward, "__module__", "").startswith("transformers.models.")
    return is_transformers and argument is not None and "Tensor" in str(argument.annotation)


def _has_prompts(batch: Mapping[str, Any]) -> bool:
    return "labels" in batch and bool((batch["labels"][:, 0] == IGNORED).all())


def _setting(model: Any, name: str) -> Any:
    """Return an attribute of a transformers model's config or text config, or None."""
    config = getattr(model, "config", None)
    return getattr(config, name, getattr(getattr(config, "text_config", None), name, None))


def _has_default_values(name: str, values: Tensor, mask: Tensor | None) -> bool:
    """Return whether a model that does not take this input assumes the same values."""
    usual = torch.arange(values.shape[-1], device=values.device) if name == "position_ids" else 0
    return bool(((values == usual) | (False if mask is None else mask == 0)).all())


def _split_at_prompt(batch: Mapping[str, Any], config: Any) -> Mapping[str, Any]:
    """Split each decoder-only row into prompt and answer, or an encoder would read the answer.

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


def _for_model(model: Any, batch: Any, task: str) -> Mapping[str, Any]:
    if not isinstance(batch, Mapping) or "labels" not in batch:
        raise UserError(f"The task '{task}' takes batches that are mappings with 'labels'.")
    if REFERENCES in batch:
        if not _setting(model, "is_encoder_decoder"):
            raise UserError(_NEEDS_ENCODER)
        return {name: each for name, each in batch.items() if name != REFERENCES}
    is_text = _setting(model, "is_encoder_decoder") and batch["labels"].ndim == 2
    return _split_at_prompt(batch, model.config) if is_text else batch


def _refuse_copying(model: Any, batch: Any, tokenizer: Any) -> None:
    """Refuse built-in plain text for an encoder-decoder, since its labels are its inputs."""
    is_plain = tokenizer is not None and tokenizer in padded_by_regkit and REFERENCES not in batch
    tokens, labels = batch.get("input_ids"), batch["labels"]
    is_alike = type(tokens) is Tensor and tokens.shape == labels.shape
    if (
        is_plain
        and is_alike
        and _setting(model, "is_encoder_decoder")
        and model not in _not_copying
    ):
        if ((labels == tokens) | (batch.get("attention_mask", 1) == 0)).all():
            raise UserError(
                f"The encoder of {type(model).__name__} would read the very text that its decoder "
                "has to write. Give it the dataset text-pairs, with task=seq2seq."
            )
        _not_copying.add(model)


def _is_decoder(model: Any) -> bool:
    return getattr(model, "can_generate", bool)() and not model.config.is_encoder_decoder


def _masked(
    batch: Mapping[str, Any], tokenizer: Any, probability: float, is_training: bool
) -> Mapping[str, Any]:
    """Mask tokens for a masked language model, unless the batch is masked already."""
    tokens, labels = batch.get("input_ids"), batch["labels"]
    if type(tokens) is not Tensor or tokens.shape != labels.shape:
        return batch
    is_label, is_real = labels != IGNORED, batch.get("attention_mask", torch.ones_like(tokens)) > 0
    # Masking leaves a tenth of the labelled tokens as they are, so a few may all be.
    is_certain = is_label.sum() >= 12 or (is_label == is_real).all()
    if not (is_certain and (tokens == labels)[is_label].all()):
        return batch
    if getattr(tokenizer, "mask_token", None) is None:
        raise UserError(
            "The inputs of the masked language model show its labels. Mask them in the dataset, or "
            "give that a tokenizer with a mask token, as by special_tokens: {mask: '<mask>'}."
        )
    from transformers import DataCollatorForLanguageModeling

    collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=probability)
    is_kept = ~is_label.cpu() | torch.isin(tokens.cpu(), torch.tensor(tokenizer.all_special_ids))
    inputs = tokens.to("cpu", copy=True)
    if is_training:
        inputs, targets = collator.torch_mask_tokens(inputs, is_kept)
    else:  # a text's masks follow from the text, so that its score does not depend on its batch
        targets = torch.full_like(inputs, IGNORED)
        for row, real in enumerate(is_real.cpu()):
            text = inputs[row, real]
            collator.generator = torch.Generator().manual_seed(zlib.crc32(text.numpy().tobytes()))
            masked, own = collator.torch_mask_tokens(text[None], is_kept[row, real][None])
            inputs[row, real], targets[row, real] = masked[0], own[0]
    return {**batch, "input_ids": inputs.to(tokens.device), "labels": targets.to(tokens.device)}


def _refuse_unclear_vectors(model: Any, labels: Any) -> None:
    """Refuse score vectors without a `problem_type`, which transformers takes for multi-label."""
    is_open = getattr(getattr(model, "config", None), "problem_type", "") is None
    is_vector = type(labels) is Tensor and labels.ndim == 2 and labels.is_floating_point()
    is_unclear = is_open and is_vector and labels.shape[1] == model.config.num_labels > 1
    if is_unclear and ((labels != 0) & (labels != 1)).any():
        raise UserError(
            "The targets are vectors of scores. Set model.config.problem_type to regression, or to "
            "multi_label_classification if they are probabilities."
        )


def _for_head(labels: Tensor, outputs: int) -> Tensor:
    """Return the labels as floats for a head with one output, and else as class indices."""
    if outputs == 1:
        return labels.float()
    # Reading integers from a GPU would make each step wait, and its kernel refuses them too.
    if type(labels) is Tensor and (labels.is_cpu or labels.is_floating_point()):
        is_class = (labels == labels.long()) & (labels >= 0) & (labels < outputs)
        for wrong in labels[~is_class & (labels != IGNORED)][:1].tolist():
            raise UserError(
                f"A label is {wrong:g}, and the head has the classes 0 to {outputs - 1}. List the "
                "labels as the dataset's `classes`. For scores, set model.config.num_labels=1."
            )
    return labels.long()


def _with_loss(model: Any, batch: Mapping[str, Any]) -> Any:
    outputs = model(**batch)
    if getattr(outputs, "loss", None) is None:
        raise UserError("The model gave no loss. Choose an Auto class that has a head.")
    return outputs


def _check_metrics_and_generate(metrics: dict[str, Any] | None, generate: Any = None) -> None:
    WithMetricObjects.check_arguments(metrics)
    Generation.check_arguments(generate)


class OwnLoss(WithMetricObjects):
    """Calls `model(**batch)` and takes its `loss`, as transformers' Trainer does.

    With a label for each token, the loss is weighted by those that count. With a class for each
    sample, accuracy is logged too. `metrics` maps names to torchmetrics-style objects. In
    evaluation they get probabilities and labels or, from a regression head, its values and targets.
    A binary metric gets the second class's probability. `generate` holds the options for
    predictions that are generated text. For a masked language model, `mask_probability` of the
    tokens are masked, unless the data has masked some already.
    """

    def __init__(
        self,
        metrics: dict[str, Any] | None = None,
        generate: dict[str, Any] | None = None,
        mask_probability: Annotated[float, Field(gt=0, le=1)] = 0.15,
        *,
        run_tokenizer: Any = None,
    ) -> None:
        super().__init__(metrics)
        self._generation = Generation(generate, run_tokenizer)
        self._mask_probability, self._has_trained = mask_probability, active.is_rebuilding()

    check_arguments = staticmethod(_check_metrics_and_generate)

    def step(self, model: Any, batch: Any) -> Output:
        given, batch = batch, _for_model(model, batch, "hf")
        if not self._has_trained:
            _refuse_copying(model, given, self._generation.tokenizer)
        check_isolation(model, batch)
        bare = getattr(model, "get_base_model", lambda: model)()
        if type(bare).__name__.endswith(("ForMaskedLM", "WithLMHeadModel")):
            batch = _masked(
                batch, self._generation.tokenizer, self._mask_probability, model.training
            )
        elif _is_decoder(model) and batch["labels"].ndim == 2 and not self._has_trained:
            check_causality(model, batch)
        if not self._has_trained:
            _refuse_unclear_vectors(model, batch["labels"])
        if batch["labels"].ndim == 1 and type(bare).__name__.endswith("Classification"):
            batch = {**batch, "labels": _for_head(batch["labels"], bare.config.num_labels)}
        batch = as_model_needs(model, batch)
        outputs, labels = _with_loss(model, batch), batch["labels"]
        measures = bool(self.metrics) and not model.training
        if labels.is_floating_point():
            objects = self._updated_with_floats(model, outputs.logits, labels) if measures else {}
            return Output(outputs.loss, None, objects)
        if labels.ndim == 1:
            accuracy, number = accuracy_of(outputs.logits, labels)
            objects = self._updated_with_classes(outputs.logits, labels) if measures else {}
            return Output(outputs.loss, number, {"accuracy": accuracy} | objects)
        shift = int(_is_decoder(model))
        targets, objects = labels[:, shift:], {}
        if measures:
            logits = outputs.logits[:, : outputs.logits.shape[1] - shift]
            objects = self._updated_with_classes(logits.flatten(0, 1), targets.flatten())
        count = (targets != IGNORED).sum()
        return Output(outputs.loss.masked_fill(count == 0, 0), count, objects)

    def _updated_with_floats(self, model: Any, logits: Tensor, labels: Tensor) -> dict[str, Any]:
        if _setting(model, "problem_type") == "multi_label_classification":
            is_hard = bool((labels == labels.long()).all())  # torchmetrics wants those as integers
            return self._updated(logits.float().sigmoid(), labels.long() if is_hard else labels)
        return self._updated(logits.float().reshape(labels.shape), labels)

    def predict(self, model: Any, batch: Any, classes: list[Any] | None = None) -> Any:
        if getattr(model, "can_generate", bool)() and "input_ids" in batch and "labels" in batch:
            if _setting(model, "is_encoder_decoder"):
                return self._generation.answer(model, _for_model(model, batch, "hf"))
            if _has_prompts(batch):
                return self._generation.continue_prompts(model, batch)
        logits = model(**{name: each for name, each in batch.items() if name != "labels"}).logits
        if _setting(model, "problem_type") == "multi_label_classification":
            columns = zip(
                classes or range(logits.shape[1]), logits.float().sigmoid().T, strict=True
            )
            return {f"probability/{name}": each for name, each in columns}
        is_choice = logits.ndim == 2 and logits.shape[1] > 1 and classes
        return class_columns(logits, classes) if is_choice else logits


class Seq2Seq(WithMetricObjects):
    """An encoder-decoder's own loss, as a mean over the targets' tokens.

    With `generate` or `metrics`, an evaluation also generates each sample's text and logs
    `exact_match`. `generate` holds the options of transformers' `generate`: `{num_beams: 4}`.
    `metrics` maps names to objects that get those texts and the targets, as torchmetrics' do:
    `{chrf: {_name_: "torchmetrics.text:CHRFScore"}}`. A metric whose `update` takes nested
    sequences, as BLEU's does, gets each target as a list of one.
    """

    def __init__(
        self,
        generate: dict[str, Any] | None = None,
        metrics: dict[str, Any] | None = None,
        *,
        run_tokenizer: Any = None,
    ) -> None:
        generates = generate is not None or bool(metrics)
        super().__init__({"exact_match": ExactMatch(), **(metrics or {})} if generates else None)
        self._has_trained = active.is_rebuilding()
        self._generation = Generation(generate, run_tokenizer)

    check_arguments = staticmethod(_check_metrics_and_generate)

    @staticmethod
    def refuses_strategies(generate: Any, metrics: Any) -> dict[str, str]:
        reason = "Its ranks would generate out of step. Use fsdp, or remove generate and metrics."
        return {"deepspeed": reason} if generate is not None or metrics else {}

    def step(self, model: Any, batch: Any) -> Output:
        inputs = self._inputs(model, batch)
        if not self._has_trained:
            _refuse_copying(model, batch, self._generation.tokenizer)
        loss, labels = _with_loss(model, inputs).loss, inputs["labels"]
        count, objects = (labels != IGNORED).sum(), {}
        if self.metrics and not model.training:
            targets = batch.get(REFERENCES) or self._generation.decode(
                [row[row != IGNORED] for row in labels]
            )
            objects = update_with_texts(
                self.metrics, self._generation.answer(model, inputs), targets
            )
        return Output(loss.masked_fill(count == 0, 0), count, objects)

    def predict(self, model: Any, batch: Any) -> list[str]:
        return self._generation.answer(model, self._inputs(model, batch))

    def _inputs(self, model: Any, batch: Any) -> Mapping[str, Any]:
        if not _setting(model, "is_encoder_decoder"):
            raise UserError(_NEEDS_ENCODER)
        return _for_model(model, batch, "seq2seq")
