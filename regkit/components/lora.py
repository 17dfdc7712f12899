"""The init scheme `lora`, and the loading of adapters that are in peft's format."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import nn

from regkit import UserError, require
from regkit.kinds.selection import Patterns, listed
from regkit.runtime import active
from regkit.weights import adapters

_NOT_MERGEABLE = ("alora_invocation_tokens", "arrow_config", "layer_replication")
_SHAPE_THE_UPDATE = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")
_log = logging.getLogger(__name__)


@dataclass
class Lora:
    """Wraps the model in peft's LoRA. Checkpoints then hold only what is trained.

    `targets` are ends of module names; by default, peft's choice for a model that it knows and
    otherwise every linear layer. A new head and added tokens are trained in full, as are the
    modules in `train_also`. The export has the adapters merged in or, with `export: unload`, left
    out; adapter/ has them either way. `options` go to peft's LoraConfig.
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

        modules = dict(model.named_modules())
        for wanted in (*listed(self.targets), *listed(self.train_also)):
            if not _named(model, [wanted]):
                weighted = [name for name, m in modules.items() if list(m.parameters(False))]
                ends = sorted({name.rpartition(".")[2] for name in weighted})
                raise UserError(
                    f"lora: no module's name ends in '{wanted}'. Choices: {', '.join(ends)}."
                )
        asked = [*listed(self.train_also), *listed(self.options.get("modules_to_save"))]
        extras = adapters.extras_for(_needed_extras(model))
        added = [name for name in extras.modules if name in modules and not _is_within(name, asked)]
        whole = [*asked, *added]
        targets = listed(self.targets) or _usual_targets(model, whole, peft)
        chosen = _named(model, targets)
        if not self.options.get("ensure_weight_tying"):
            _untie(model, [*chosen, *_named(model, whole)])
        settings = {
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": self.dropout,
            "target_modules": targets,
            "fan_in_fan_out": any(type(module).__name__ == "Conv1D" for module in chosen),
        }
        if extras.has_tokens and (rows := _added_rows(model, [*chosen, *_named(model, whole)])):
            settings["trainable_token_indices"] = rows
        settings |= self.options | {"modules_to_save": whole or None}
        base = {
            name: each.weight
            for name, each in modules.items()
            if each in chosen and _has_weight(each)
        }
        before = adapters.sampled_fingerprint(base) if "init_lora_weights" in settings else None
        try:
            wrapped = peft.get_peft_model(model, peft.LoraConfig(**settings))  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise UserError(f"lora: {error}") from None
        if before and before != adapters.sampled_fingerprint({n: modules[n].weight for n in base}):
            self._note_changed_base(wrapped)
        for name in (name for name in added if _has_statistics(modules[name])):
            model.get_submodule(name).requires_grad_(False)
        for parameter in wrapped.parameters() if adapters.BASE_DTYPE in vars(model) else ():
            if parameter.requires_grad:  # those that are trained in full
                parameter.data = parameter.data.float()
        if trained := [name for name in added if not _has_statistics(modules[name])]:
            _log.info(f"lora trains these in full, since the base lacks them: {', '.join(trained)}")
        vars(wrapped)["merges_on_export"] = self.export == "merge"
        return wrapped

    def _note_changed_base(self, wrapped: nn.Module) -> None:
        """PiSSA and its kind take the first adapters out of the base's weights."""
        if self.export == "merge" and not self.options.get("use_dora"):
            adapters.note_first_adapters(wrapped)
        elif not active.is_rebuilding():
            raise UserError(
                f"lora: init_lora_weights={self.options['init_lora_weights']} changes the base, so "
                "adapter/ would not fit its source. Leave out `export: unload` and use_dora."
            )


def _named(model: nn.Module, ends: Iterable[str]) -> list[nn.Module]:
    dotted = tuple(f".{each}" for each in ends)
    return [module for name, module in model.named_modules() if f".{name}".endswith(dotted)]


def _is_within(name: str, ends: Iterable[str]) -> bool:
    return any(f".{each}." in f".{name}." for each in ends)


def _has_weight(module: nn.Module) -> bool:
    return isinstance(getattr(module, "weight", None), torch.Tensor)


def _has_statistics(module: nn.Module) -> bool:
    return getattr(module, "running_mean", None) is not None


def _needed_extras(model: nn.Module) -> adapters.Extras:
    """Return what adapter/ has to hold besides, for it to give the trained model on its base."""
    origin = adapters.origin_of(model)
    new = [name.rpartition(".")[0] for name, _ in model.named_parameters() if name in origin.new]
    if "" in new:
        raise UserError(
            "lora: the base lacks a weight that is in no layer, so peft cannot save it."
        )
    changing = [name for name, each in model.named_modules() if _has_statistics(each)]
    names = list(dict.fromkeys([*new, *changing]))
    outermost = [n for n in names if not any(n.startswith(f"{other}.") for other in names)]
    return adapters.Extras(outermost, has_tokens=True)


def _added_rows(model: Any, covered: list[nn.Module]) -> dict[str, list[int]]:
    """Return the added tokens, for each of their layers that is not trained in another way."""
    if not (rows := adapters.origin_of(model).added_tokens):
        return {}
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    if (
        outputs in covered
        and inputs not in covered
        and getattr(model.config, "tie_word_embeddings", False)
    ):
        raise UserError(
            "lora: peft cannot train added tokens in an encoder-decoder together with its head. "
            "Take the head out of targets and train_also. Its rows for those tokens are trained."
        )
    is_apart = outputs is not None and outputs.weight is not inputs.weight
    layers = [each for each in [inputs, *[outputs] * is_apart] if each not in covered]
    return {name: list(rows) for name, each in model.named_modules() if each in layers}


def _usual_targets(model: nn.Module, whole: list[str], peft: Any) -> list[str]:
    known = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    if targets := known.get(getattr(getattr(model, "config", None), "model_type", None)):
        return list(targets)
    uses = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]
    # Merging into a tied weight would change its other use too.
    return [
        name
        for name, module in model.named_modules()
        if type(module) is nn.Linear and uses.count(id(module.weight)) == 1
        if not _is_within(name, whole)
    ]


def _untie(model: nn.Module, changed: list[nn.Module]) -> None:
    """peft changes one use of a tied weight, so the export has to leave the others alone."""
    uses = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]
    layers: list[Any] = [layer for each in changed for layer in each.modules()]
    for layer in layers:
        if (count := uses.count(id(getattr(layer, "weight", None)))) > 1:
            layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)
            # An encoder and a decoder stay tied.
            for config in (getattr(each, "config", None) for each in model.modules() if count == 2):
                if config is not None and getattr(config, "tie_word_embeddings", False):
                    config.tie_word_embeddings = False


def load_adapter_folder(model: Any, folder: Path) -> None:
    """Load into the model's own adapters or, if it has none, merge into its weights."""
    require("peft", extra="hf", purpose=f"{folder}, which holds adapters,")
    import peft

    theirs: Any = peft.PeftConfig.from_pretrained(str(folder))
    if is_wrapped := adapters.has_adapters(model):
        ours = model.active_peft_config
        for name in (n for n in _SHAPE_THE_UPDATE if getattr(ours, n) != getattr(theirs, n, None)):
            raise UserError(
                f"The adapters in {folder} have {name}={getattr(theirs, name, None)}, and `lora` "
                f"has {getattr(ours, name)}. Give it the same, or put `pretrained` before it."
            )
    else:
        flags = {
            name: each.requires_grad
            for name, each in model.named_parameters(remove_duplicate=False)
        }
        ends = [*listed(theirs.modules_to_save)]
        ends += [] if isinstance(theirs.target_modules, str) else theirs.target_modules or ()
        if not getattr(theirs, "ensure_weight_tying", False):
            _untie(model, _named(model, ends))
    try:
        wrapped = model if is_wrapped else peft.get_peft_model(model, theirs)
        saved = peft.load_peft_weights(str(folder), device="cpu")
        wanted = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
        report: Any = peft.set_peft_model_state_dict(wrapped, saved)
        absent = [name for name in wanted if "lora_" in name and name not in saved]
        if misfits := [*absent, *(each for each in report.unexpected_keys if each not in wanted)]:
            raise ValueError(f"only one of them has {min(misfits)}.")
    except (ValueError, RuntimeError, KeyError) as error:
        raise UserError(f"The adapters in {folder} do not fit the model: {error}") from None
    if not is_wrapped:
        wrapped.merge_and_unload(safe_merge=True)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(flags.get(name, True))
