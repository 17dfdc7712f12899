"""The init scheme `lora`, and the loading of adapters that are in peft's format."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import nn

from regkit import UserError, require, suggest
from regkit.kinds.selection import Patterns, listed
from regkit.runtime import active
from regkit.weights import adapters
from regkit.weights.ties import tied, untie

_NOT_MERGEABLE = ("alora_invocation_tokens", "arrow_config", "layer_replication")
_HANDLED = {
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "task_type"),
    *("target_parameters", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    *("bias", "lora_bias", "init_lora_weights", "loftq_config", "fan_in_fan_out", "revision"),
}
_ALL_LINEAR = "all-linear"
_UPDATE_OPTIONS = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
_log = logging.getLogger(__name__)


@dataclass
class Lora:
    """Wraps the model in peft's LoRA. Checkpoints then hold only what is trained.

    `targets` are ends of module names, or `all-linear`; by default, peft's choice for a model that
    it knows and otherwise every linear layer. A new head and added tokens are trained in full, as
    are the modules in `train_also`. The export has the adapters merged in or, with
    `export: unload`, left out; adapter/ has them either way. `options` go to peft's LoraConfig.
    """

    rank: PositiveInt = 8
    alpha: PositiveFloat = 16
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    targets: Patterns = None
    train_also: Patterns = None
    export: Literal["merge", "unload"] = "merge"
    options: dict[str, Any] = field(default_factory=dict)

    needs_base_weights = True
    refuses_strategies = ("deepspeed",)

    @staticmethod
    def check_arguments(options: dict[str, Any]) -> None:
        require("peft", extra="hf", purpose="lora")
        for name in filter(options.get, _NOT_MERGEABLE):
            raise ValueError(f"With {name}, the adapters cannot be merged for the export.")

    def apply(self, model: nn.Module) -> nn.Module:
        import peft

        is_new, modules = not active.is_rebuilding(), dict(model.named_modules())
        targets = self.options.get("target_modules") or listed(self.targets)
        targets = _ALL_LINEAR if targets == [_ALL_LINEAR] else targets
        asked = [*listed(self.train_also), *listed(self.options.get("modules_to_save"))]
        _refuse_unknown_names(model, [*listed(self.targets), *listed(self.train_also)])
        needed = _needed_extras(model, [*_matched(model, targets), *_within(model, asked)])
        extras = adapters.extras_for(needed)
        added = [name for name in extras.modules if name in modules and not _is_within(name, asked)]
        targets = targets or _usual_targets(model, [*asked, *added], peft)
        chosen, whole = _matched(model, targets), _within(model, [*asked, *added])
        if is_new:
            self._refuse_what_cannot_be_exported(model, chosen, whole)
        if not self.options.get("ensure_weight_tying"):
            untie(model, [*chosen, *whole])
        settings: dict[str, Any] = {
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": self.dropout,
        }
        settings["fan_in_fan_out"] = any(type(each).__name__ == "Conv1D" for each in chosen)
        settings |= _token_settings(model, extras.tokens, [*chosen, *whole]) | self.options
        settings |= {"target_modules": targets, "modules_to_save": [*asked, *added] or None}
        base = {n: each for n, each in modules.items() if each in chosen and _has_weight(each)}
        before = _fingerprint(base) if "init_lora_weights" in settings else None
        try:
            wrapped = peft.get_peft_model(model, peft.LoraConfig(**settings))
        except (TypeError, ValueError) as error:
            raise UserError(f"lora: {error}") from None
        if before and before != _fingerprint(base):
            self._record_changed_base(wrapped)
        for name in (name for name in added if _has_statistics(modules[name])):
            model.get_submodule(name).requires_grad_(False)
        for layer in wrapped.modules() if adapters.BASE_DTYPE in vars(model) else ():
            # Fully trained layers need float32, as does LayerNorm to accept float32 inputs.
            for parameter in layer.parameters(recurse=False):
                if parameter.requires_grad or isinstance(layer, nn.LayerNorm):
                    parameter.data = parameter.data.float()
        if trained := [name for name in added if not _has_statistics(modules[name])]:
            _log.info(f"lora trains these in full, since the base lacks them: {', '.join(trained)}")
        vars(wrapped)["merges_on_export"] = self.export == "merge"
        return wrapped

    def _refuse_what_cannot_be_exported(
        self, model: Any, chosen: list[nn.Module], whole: list[nn.Module]
    ) -> None:
        """Refuse settings that peft would train, but then merge or load wrongly or not at all."""
        options, shared = self.options, tied(model)
        for name in sorted(name for name in options.keys() - _HANDLED if options[name]):
            raise UserError(
                f"lora: regkit cannot vouch for an export with the option {name}. "
                f"{suggest(name, _HANDLED) or 'Leave it out.'}"
            )
        if options.get("ensure_weight_tying") and any(
            parameter in shared for layer in chosen for parameter in layer.parameters()
        ):
            raise UserError(
                "lora: an adapter on a tied weight cannot be merged with ensure_weight_tying. "
                "Leave that out, or move the layer from targets to train_also."
            )
        if options.get("lora_bias") and any(getattr(e, "bias", None) is None for e in chosen):
            raise UserError("lora: a target has no bias to merge lora_bias into. Leave that out.")
        if (
            adapters.origin_of(model).added_tokens
            and _is_seq2seq(model)
            and _lacks_inputs(model, [*chosen, *whole])
        ):
            raise UserError(
                "lora: peft cannot train added tokens in an encoder-decoder with its head. "
                "Take the head out of targets and train_also. Its rows for them are trained."
            )

    def _record_changed_base(self, wrapped: nn.Module) -> None:
        """Record the initial adapters that PiSSA and the like subtract from the base, or refuse."""
        saves_base = any(hasattr(each, "lora_A") for each in adapters.grown_layers(wrapped))
        if self.export == "merge" and not (self.options.get("use_dora") or saves_base):
            adapters.record_initial_adapters(wrapped)
        elif not active.is_rebuilding():
            fix = "Leave out `export: unload` and use_dora."
            raise UserError(
                f"lora: init_lora_weights={self.options['init_lora_weights']} changes the base, so "
                "adapter/ would not fit its source. "
                + ("With added tokens, take their layers out of targets." if saves_base else fix)
            )


def _refuse_unknown_names(model: nn.Module, ends: list[str]) -> None:
    for wanted in (each for each in ends if each != _ALL_LINEAR and not _named(model, [each])):
        weighted = [name for name, each in model.named_modules() if list(each.parameters(False))]
        choices = ", ".join(sorted({name.rpartition(".")[2] for name in weighted}))
        raise UserError(f"lora: no module's name ends in '{wanted}'. Choices: {choices}.")


def _matched(model: Any, targets: Any) -> list[nn.Module]:
    """Return the layers for peft's `target_modules`: ends of names, a regex or `all-linear`."""
    if targets == _ALL_LINEAR:
        head = getattr(model, "get_output_embeddings", lambda: None)()
        linear = (e for e in model.modules() if type(e).__name__ in ("Linear", "Conv1D"))
        return [each for each in linear if each is not head]
    if isinstance(targets, str):
        return [each for name, each in model.named_modules() if re.fullmatch(targets, name)]
    return _named(model, targets or ())


def _within(model: nn.Module, ends: Iterable[str]) -> list[nn.Module]:
    return [layer for each in _named(model, ends) for layer in each.modules()]


def _fingerprint(layers: dict[str, Any]) -> str:
    return adapters.sampled_fingerprint({name: each.weight for name, each in layers.items()})


def _named(model: nn.Module, ends: Iterable[str]) -> list[nn.Module]:
    dotted = tuple(f".{each}" for each in ends)
    return [module for name, module in model.named_modules() if f".{name}".endswith(dotted)]


def _is_within(name: str, ends: Iterable[str]) -> bool:
    return any(f".{each}." in f".{name}." for each in ends)


def _has_weight(module: nn.Module) -> bool:
    return isinstance(getattr(module, "weight", None), torch.Tensor)


def _has_statistics(module: nn.Module) -> bool:
    return getattr(module, "running_mean", None) is not None


def _needed_extras(model: Any, covered: list[nn.Module]) -> adapters.Extras:
    """Return what adapter/ has to hold besides, for it to give the trained model on its base."""
    origin = adapters.origin_of(model)
    new = [name.rpartition(".")[0] for name, _ in model.named_parameters() if name in origin.new]
    if "" in new:
        raise UserError(
            "lora: the base lacks a weight that is in no layer, so peft cannot save it."
        )
    if origin.added_tokens and _lacks_inputs(model, covered) and not _is_seq2seq(model):
        # On the tied base, peft would pass rows of the input embeddings on to the head.
        new += [n for n, each in model.named_modules() if each is model.get_input_embeddings()]
    changing = [name for name, each in model.named_modules() if _has_statistics(each)]
    names = list(dict.fromkeys([*new, *changing]))
    outermost = [n for n in names if not any(n.startswith(f"{other}.") for other in names)]
    return adapters.Extras(outermost, len(origin.added_tokens))


def _is_seq2seq(model: Any) -> bool:
    return bool(model.config.is_encoder_decoder)


def _lacks_inputs(model: Any, covered: list[nn.Module]) -> bool:
    """Return whether a tied head is trained, and the input embeddings are not."""
    is_tied = getattr(model.config, "tie_word_embeddings", False)
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    return is_tied and outputs in covered and inputs not in covered


def _token_settings(model: Any, count: int, covered: list[nn.Module]) -> dict[str, Any]:
    """Return peft's settings to train the last `count` tokens in layers not otherwise trained."""
    if not (count and (end := adapters.origin_of(model).added_tokens.stop)):
        return {}
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    is_apart = outputs is not None and outputs.weight is not inputs.weight
    layers = [each for each in [inputs, *[outputs] * is_apart] if each not in covered]
    rows = {n: list(range(end - count, end)) for n, e in model.named_modules() if e in layers}
    return {"trainable_token_indices": rows or None}


def _usual_targets(model: nn.Module, whole: list[str], peft: Any) -> list[str]:
    known = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    if targets := known.get(getattr(getattr(model, "config", None), "model_type", None)):
        return list(targets)
    shared = tied(model)  # merging into one would change its other use too
    return [
        name
        for name, module in model.named_modules()
        if type(module) is nn.Linear and module.weight not in shared
        if not _is_within(name, whole)
    ]


def load_adapter_folder(model: Any, folder: Path) -> None:
    """Load into the model's own adapters or, if it has none, merge into its weights."""
    require("peft", extra="hf", purpose=f"{folder}, which holds adapters,")
    import peft

    theirs: Any = peft.PeftConfig.from_pretrained(str(folder))
    if is_wrapped := adapters.has_adapters(model):
        ours = model.active_peft_config
        for name in (n for n in _UPDATE_OPTIONS if getattr(ours, n) != getattr(theirs, n, None)):
            raise UserError(
                f"The adapters in {folder} have {name}={getattr(theirs, name, None)}, and `lora` "
                f"has {getattr(ours, name)}. Give it the same, or put `pretrained` before it."
            )
    else:
        flags = {
            name: each.requires_grad
            for name, each in model.named_parameters(remove_duplicate=False)
        }
        whole = _named(model, listed(theirs.modules_to_save))
        if not getattr(theirs, "ensure_weight_tying", False):
            untie(model, [*_matched(model, theirs.target_modules), *whole])
    try:
        wrapped = model if is_wrapped else peft.get_peft_model(model, theirs)
        saved = peft.load_peft_weights(str(folder), device="cpu")
        has_grown = bool(adapters.grown_layers(wrapped))
        wanted = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=has_grown)
        report: Any = peft.set_peft_model_state_dict(wrapped, saved)
        absent = [name for name in wanted if "lora_" in name and name not in saved]
        # Under `lora`, anything else would land in the frozen base, and so in no checkpoint.
        surplus = saved if is_wrapped else report.unexpected_keys
        if misfits := [*absent, *(each for each in surplus if each not in wanted)]:
            fix = " Give `lora` the same targets and train_also, or put `pretrained` before it."
            raise ValueError(f"only one of them has {min(misfits)}.{fix * is_wrapped}")
    except (ValueError, RuntimeError, KeyError) as error:
        raise UserError(f"The adapters in {folder} do not fit the model: {error}") from None
    if not is_wrapped:
        wrapped.merge_and_unload(safe_merge=True)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(flags.get(name, True))
