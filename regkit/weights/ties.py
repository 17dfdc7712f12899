"""Gives a model's tied weights their own parameters, where their values differ or are going to.

transformers does so as it loads, so a model that is built from its config alone has more ties.
"""

import itertools
import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from regkit.runs import checkpoints
from regkit.runs.folder import RunFolder
from regkit.weights.reading import read_shapes, stream_tensors


def untie_as_in(
    model: nn.Module, places: Mapping[str, tuple[Path, str]], key: str | None = None
) -> None:
    """Untie the weights whose stored values differ.

    `places` maps each name in the model to its file and its name there.
    """
    for parameter, names in tied(model).items():
        by_value: dict[Tensor, list[str]] = {}
        for name in names if len(places.keys() & names) > 1 else ():
            file, theirs = places.get(name, (None, ""))
            for _, tensor in stream_tensors(file, key, [theirs]) if file else ():
                equal = (each for each in by_value if _are_equal(each, tensor))
                by_value.setdefault(next(equal, tensor), []).append(name)
        for others in list(by_value.values())[1:]:
            own = nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
            for owner, _, attribute in (name.rpartition(".") for name in others):
                setattr(model.get_submodule(owner), attribute, own)
            logging.getLogger(__name__).info(f"{others[0]} is not tied to {names[0]} in the file.")


def _are_equal(one: Tensor, other: Tensor) -> bool:
    other = other.to(one.dtype)
    return one.shape == other.shape and (one.equal(other) or one.allclose(other, 0, 0, True))


def stored_weights(run: RunFolder, prefers_export: bool) -> Path | None:
    """Return a file of the run's weights that opens, to tell the form of its model by."""
    steps = reversed(checkpoints.saved_steps(run.checkpoints_dir))
    folders = (checkpoints.folder_for(run.checkpoints_dir, step) for step in steps)
    saved = (checkpoints.located(each, checkpoints.WEIGHTS) for each in folders)
    for file in itertools.chain([run.weights_file] * prefers_export, saved):
        with suppress(Exception):  # for whoever loads it to report
            read_shapes(file, None)
            return file
    return None


def untie_as_stored(model: nn.Module, file: Path) -> None:
    if tied(model):
        untie_as_in(model, {name: (file, name) for name in read_shapes(file, None)})


def tied(model: nn.Module) -> dict[Any, list[str]]:
    """Return the names of each parameter that has several."""
    uses = defaultdict[Tensor, list[str]](list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        uses[parameter].append(name)
    return {parameter: names for parameter, names in uses.items() if len(names) > 1}


def untie(model: nn.Module, changed: list[nn.Module]) -> None:
    """Untie the weights of `changed`, since peft changes one use and the others must stay."""
    shared = tied(model)
    layers: dict[Any, None] = dict.fromkeys(layer for each in changed for layer in each.modules())
    for layer in layers:
        if count := len(shared.get(getattr(layer, "weight", None), ())):
            layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)
            # An encoder and a decoder stay tied.
            for config in (getattr(each, "config", None) for each in model.modules() if count == 2):
                if config is not None and getattr(config, "tie_word_embeddings", False):
                    config.tie_word_embeddings = False


def state_to_save(model: Any) -> dict[str, Tensor] | None:
    """Correct a transformers config that says its embeddings are tied, when they are not.

    Return the state dict for `save_pretrained`, if that then has to hold each use of a weight.
    """
    config, outputs = model.config, model.get_output_embeddings()
    if not (hasattr(config, "tie_word_embeddings") and hasattr(outputs, "weight")):
        return None
    if (
        model.main_input_name != "input_ids"
        or outputs.weight is model.get_input_embeddings().weight
    ):
        return None
    # To T5's config, False means another scaling. Its weights stay apart if they differ.
    untied = type(config).from_dict(config.to_dict() | {"tie_word_embeddings": False})
    config.tie_word_embeddings = untied.tie_word_embeddings
    again = {name for names in tied(model).values() for name in names[1:]}
    if untied.tie_word_embeddings or not again:
        return None
    return {n: each.clone() if n in again else each for n, each in model.state_dict().items()}
