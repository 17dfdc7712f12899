"""Any model that one of transformers' Auto classes can build."""

import difflib
import inspect
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary, WeakSet

import torch
from pydantic import PositiveInt
from torch import nn

from regkit import Location, UserError, dist, require, suggest
from regkit.components.hf.turns import end_of_turn
from regkit.kinds.selection import Patterns, listed, matches
from regkit.runs import exports
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.weights import run_of_weights
from regkit.runtime import active
from regkit.weights import LoadReport, is_superseded
from regkit.weights.adapters import BASE_DTYPE, has_adapters, origin_of, record_source
from regkit.weights.loading import unloaded_modules

_log = logging.getLogger(__name__)
_stop_tokens: WeakKeyDictionary[nn.Module, list[int]] = WeakKeyDictionary()
"""The tokens that end the data's texts and turns, which a model's own config may lack."""
padded_by_regkit: WeakSet[Any] = WeakSet()
"""The tokenizers of the built-in datasets, which pad with `padding_of`."""


@contextmanager
def explained(source: str) -> Iterator[None]:
    """Hide transformers' progress bars off a terminal, and turn its load errors into UserErrors."""
    import transformers

    if not os.isatty(2) or dist.rank():
        transformers.logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(
            f"{source} cannot be loaded: {str(error).strip().splitlines()[0]}"
        ) from None


def _auto_class(name: str) -> Any:
    import transformers

    def short(full: str) -> str:
        key = "".join(filter(str.isalnum, full.lower()))
        return key.removeprefix("automodel").removeprefix("for") or "base"

    classes = {short(each): each for each in dir(transformers) if each.startswith("AutoModel")}
    if short(name) not in classes:
        close = difflib.get_close_matches(short(name), classes, cutoff=0.5)
        choices = ", ".join(classes[each] for each in close) or "causal-lm, image-classification"
        raise ValueError(f"transformers has no Auto class '{name}'. Try: {choices}.")
    return classes[short(name)]


def hf(
    auto: str,
    source: Location | None = None,
    model_type: str | None = None,
    pretrained: bool = True,
    config: dict[str, Any] | None = None,
    classes: list[str | int] | None = None,
    dtype: Literal["float32", "bfloat16"] | None = None,
    gradient_checkpointing: bool = False,
    revision: str | None = None,
    options: dict[str, Any] | None = None,
    from_scratch: Patterns = None,
    *,
    run_precision: str = "fp32",
    tokenizer_size: PositiveInt | None = None,
    run_trains_adapters: bool = False,
    run_tokenizer: Any = None,
    run_classes: list[Any] | None = None,
) -> nn.Module:
    """A transformers model. `auto` is `causal-lm`, `image-classification`, `base` or any other.

    `source` is a hub id or a folder; with `pretrained: false` only its config is used. Without a
    source, `model_type` (`gpt2`) names a default config. `config` changes the config, and `options`
    go to `from_pretrained`. Unless `dtype` says otherwise, the weights are float32, as small
    updates round away in bfloat16; only the frozen base under `lora` is bfloat16 in a bf16 run.
    The embeddings grow to fit data.train's tokenizer. `classes` sizes a classifier's head, and
    names its labels in the export. A weight that the source lacks, or has in another shape, is
    refused unless it is a new head's or `from_scratch` names it.
    """
    import transformers

    builder, options = getattr(transformers, _auto_class(auto)), dict(options or {})
    has_bf16_base = dtype is None and run_precision == "bf16" and run_trains_adapters
    options["dtype"] = getattr(torch, dtype or ("bfloat16" if has_bf16_base else "float32"))
    with explained(source or f"model_type '{model_type}'"):
        settings = _config(source, model_type, config or {}, revision, options)
        names_in_source = [each for _, each in sorted((settings.id2label or {}).items())]
        are_names = all(isinstance(each, str) for each in run_classes or ())
        if (
            are_names
            and len(run_classes or ()) == settings.num_labels
            and "id2label" not in (config or {})
        ):
            classes = classes or (run_classes if "Classification" in builder.__name__ else None)
        if classes:
            settings.id2label = dict(enumerate(map(str, classes)))
            settings.label2id = {name: number for number, name in settings.id2label.items()}
        if source and pretrained and not is_superseded():
            exports.refuse_damaged(Path(source))
            # On a GPU it would fetch code from the hub, which a resume's model would then lack.
            options.setdefault("use_kernels", False)
            model = _from_pretrained(
                builder, source, settings, options | {"revision": revision}, from_scratch
            )
            new = [name for name in origin_of(model).new if "pooler." not in name]
            if classes and not (new or active.is_rebuilding()):
                _refuse_other_order(source, names_in_source, classes)
        else:
            for_building = ("dtype", "attn_implementation", "trust_remote_code")
            model = builder.from_config(
                settings, **{n: v for n, v in options.items() if n in for_building}
            )
            if source and can_generate(model):
                set_generation_config(model, generation_config_in(source, revision))
    if has_bf16_base:
        vars(model)[BASE_DTYPE] = torch.bfloat16
    if tokenizer_size and tokenizer_size > model.get_input_embeddings().weight.shape[0]:
        _grow_embeddings(model, tokenizer_size)
    if tokenizer_size and run_trains_adapters:
        known = origin_of(model).added_tokens.start or tokenizer_size
        if source and not active.is_rebuilding():
            known = min(known, _tokens_known_to(source, revision, run_tokenizer) or known)
        origin_of(model).added_tokens = range(known, tokenizer_size)
    if hasattr(run_tokenizer, "chat_template") and can_generate(model):
        ends = dict.fromkeys([run_tokenizer.eos_token_id, end_of_turn(run_tokenizer)])
        _stop_tokens[model] = [each for each in ends if each is not None]
        set_generation_config(model, None)
    if hasattr(run_tokenizer, "pad_token_id") and _looks_for_padding(model):
        _agree_on_padding(model, run_tokenizer)
    if gradient_checkpointing:
        with explained(source or str(model_type)):
            # The reentrant kind gives no gradients when the embeddings are frozen.
            enable = getattr(model, "activation_checkpointing_enable", None)
            (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    return model.train()  # type: ignore[no-any-return]


def _refuse_other_order(source: str, trained: list[str], classes: list[str | int]) -> None:
    """Refuse classes in another order than the one that the source's head was trained with."""
    places = {str(name).casefold(): number for number, name in enumerate(trained)}
    own = {places[key]: each for each in classes if (key := str(each).casefold()) in places}
    rest = (each for each in classes if each not in own.values())
    if len(trained) == len(classes) and any(classes[n] != each for n, each in own.items()):
        order = [own[n] if n in own else next(rest) for n in range(len(classes))]
        raise UserError(
            f"The head of {source} is trained for the classes {trained[:20]}, and here they are "
            f"{classes[:20]}. Give each dataset that order, with classes: {json.dumps(order)}"
        )


def _looks_for_padding(model: Any) -> bool:
    """Return whether the model finds its last token by the pad id, and not by the mask.

    A decoder's classifier does so.
    """
    return "pad_token_id" in inspect.unwrap(type(model).forward).__code__.co_names and not (
        can_generate(model) or model.config.is_encoder_decoder
    )


def _agree_on_padding(model: Any, tokenizer: Any) -> None:
    """Give the model's config the tokenizer's pad token.

    Call this after building the model, or its embedding would never train that token.
    """
    config = model.config.get_text_config()
    if tokenizer in padded_by_regkit:
        tokenizer.pad_token_id = padding_of(tokenizer)
    elif config.pad_token_id is not None:  # the user's own collate may rely on it
        return
    model.config.pad_token_id = config.pad_token_id = tokenizer.pad_token_id


def padding_of(tokenizer: Any) -> int:
    return int(
        next(e for e in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if e is not None)
    )


def _config(
    source: str | None, model_type: str | None, changes: Any, revision: Any, options: Any
) -> Any:
    from transformers import AutoConfig

    def make(**values: Any) -> Any:
        if not source:
            return AutoConfig.for_model(str(model_type), **values)
        trusts = options.get("trust_remote_code", False)
        return AutoConfig.from_pretrained(
            source, revision=revision, trust_remote_code=trusts, **values
        )

    usual = make()
    for name in changes:
        if not hasattr(usual, name):
            raise UserError(f"The model's config has no '{name}'. {suggest(name, usual.to_dict())}")
    # Passed beside the source's own label names, another number of labels causes a warning.
    others = {name: value for name, value in changes.items() if name != "num_labels"}
    made = make(**others) if others else usual
    made.num_labels = changes.get("num_labels", made.num_labels)
    return made


def _from_pretrained(
    builder: Any, source: str, config: Any, options: dict[str, Any], from_scratch: Patterns
) -> Any:
    def is_not_load_report(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()  # the report below says the same, once

    (theirs := logging.getLogger("transformers.modeling_utils")).addFilter(is_not_load_report)
    try:
        model, found = builder.from_pretrained(
            source, config=config, ignore_mismatched_sizes=True, output_loading_info=True, **options
        )
    finally:
        theirs.removeFilter(is_not_load_report)
    changed = sorted(
        each if isinstance(each, str) else each[0] for each in found["mismatched_keys"]
    )
    missing, unexpected = sorted(found["missing_keys"]), sorted(found["unexpected_keys"])
    report = LoadReport([], missing, unexpected, changed)
    report.loaded = [name for name in model.state_dict() if name not in {*report.missing, *changed}]
    if not report.loaded:
        raise UserError(f"Nothing in {source} fits {type(model).__name__}: {report}")
    gaps = [
        name
        for name in (*missing, *changed)
        if not _is_new_head(model, name) and not any(matches(name, p) for p in listed(from_scratch))
    ]
    if gaps and not active.is_rebuilding():
        modules = ", ".join(dict.fromkeys(unloaded_modules(gaps, report.loaded).values()))
        raise UserError(
            f"{source} has no weights that fit a part of {type(model).__name__}: {report}\n"
            "Check the model's `config` and `auto`. To train those from random values, give it "
            f"from_scratch: [{modules}]"
        )
    level = logging.WARNING if (gaps or unexpected) and dist.is_main() else logging.INFO
    _log.log(level, f"From {source}: {report}")
    record_source(model, {*missing, *changed})
    return model


def _is_new_head(model: Any, name: str) -> bool:
    """Return whether a weight is a pooler's or outside the base model, and predicts no tokens."""
    tokens = getattr(model.get_output_embeddings(), "weight", None)
    if tokens is not None and tokens is model.state_dict(keep_vars=True).get(name):
        return False
    is_outside = model.base_model is not model and not name.startswith(
        f"{model.base_model_prefix}."
    )
    return is_outside or bool(re.search(r"(^|\.)(pooler|classifier)\.|num_batches_tracked$", name))


def generation_config_in(source: str, revision: str | None) -> dict[str, Any] | None:
    """Return the generation settings of a hub model, a folder, a run or a file's folder."""
    from transformers import GenerationConfig

    place = os.path.dirname(source) if os.path.isfile(source) else source
    run = run_of_weights(Path(source)) if os.path.isabs(source) else None
    if run and os.path.basename(place) != "hf":
        place = str(run.dir / "hf")
        if not os.path.isdir(place):  # it has not finished
            return record_of(run).generation.get("")
    with suppress(OSError, ValueError):  # it has none
        if os.path.isdir(place) or not (os.path.isabs(place) or "://" in place):
            return GenerationConfig.from_pretrained(
                place, revision=revision or "main"
            ).to_diff_dict()
    return None


def can_generate(model: Any) -> bool:
    is_transformers = hasattr(model, "generation_config") and hasattr(model, "can_generate")
    return is_transformers and model.can_generate()


def set_generation_config(model: Any, settings: dict[str, Any] | None) -> None:
    if settings is not None:
        model.generation_config = type(model.generation_config).from_dict(settings)
    known = model.generation_config.eos_token_id
    known = known if isinstance(known, list) else [] if known is None else [known]
    if new := [each for each in _stop_tokens.get(model, ()) if each not in known]:
        model.generation_config.eos_token_id = [*known, *new]


def _generators(model: Any) -> dict[str, Any]:
    bare = model.get_base_model() if has_adapters(model) else model
    return {name: module for name, module in bare.named_modules() if can_generate(module)}


def generation_configs(model: nn.Module) -> dict[str, Any]:
    """Return the settings of each transformers model that generates, by its module's name."""
    return {n: each.generation_config.to_diff_dict() for n, each in _generators(model).items()}


def restore_generation_configs(model: nn.Module, run: RunFolder) -> None:
    """Give the model the settings in `run`'s hf/ folder, or else those that it has recorded."""
    recorded = record_of(run).generation
    for name, module in _generators(model).items():
        exported = None if name else generation_config_in(str(run.dir), None)
        set_generation_config(module, exported or recorded.get(name))


def _grow_embeddings(model: Any, size: int) -> None:
    """Resize the embeddings. New rows start at the mean, which hardly changes the predictions."""
    before = model.get_input_embeddings().weight.shape[0]
    count = len(list(model.parameters()))
    model.resize_token_embeddings(size, mean_resizing=False)
    if len(list(model.parameters())) < count and not active.is_rebuilding():
        raise UserError(
            f"To add tokens, transformers would tie embeddings that {type(model).__name__} has "
            "apart, and lose their weights. Use a tokenizer without added tokens."
        )
    with torch.no_grad():
        for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            layer.weight[before:] = layer.weight[:before].mean(0)
    origin_of(model).added_tokens, origin_of(model).has_grown = range(before, size), True
    _log.info(f"The embeddings have grown from {before:,} to {size:,} tokens.")


def _tokens_known_to(source: str, revision: str | None, tokenizer: Any) -> int | None:
    """Return the size of the source's own tokenizer, as a model may have spare rows after it."""
    from transformers import AutoTokenizer

    with suppress(OSError, ValueError):  # it has none
        theirs = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
        if theirs.vocab_size == getattr(tokenizer, "vocab_size", None):
            return len(theirs)
    return None


def _check(auto: str, source: str | None, model_type: str | None) -> None:
    require("transformers", extra="hf", purpose="The model 'hf'")
    _auto_class(auto)
    if bool(source) == bool(model_type):
        raise ValueError("Give either source (a hub id or a folder) or model_type, such as gpt2.")


def _loads_its_weights(source: str | None, pretrained: bool) -> bool:
    return bool(source and pretrained)


vars(hf).update(check_arguments=_check, builds_without_init=_loads_its_weights)
