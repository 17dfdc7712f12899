"""Loads other people's weights into a model, and says what fitted."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from regkit.kinds.selection import Patterns, listed, matches
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runtime.active import Flag
from regkit.weights.reading import read_shapes, stream_tensors
from regkit.weights.shards import assign, shape_of
from regkit.weights.sources import find_files
from regkit.weights.ties import untie_as_in

_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
superseded = Flag()
"""Set while building a model whose weights will be overwritten, so that none are fetched."""


def is_superseded() -> bool:
    return any(superseded)


@dataclass
class LoadReport:
    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """The names that the model has and the source lacks."""
    unexpected: list[str] = field(default_factory=list)
    mis_shaped: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return not (self.missing or self.unexpected or self.mis_shaped)

    def show(self, most: int | None = 6) -> str:
        lines = [f"{len(self.loaded)} tensors loaded"]
        for kind, names in list(vars(self).items())[1:]:
            more = ", ..." if most and len(names) > most else ""
            lines += [
                f"{len(names)} {kind.replace('_', '-')}: {', '.join(names[:most])}{more}"
            ] * bool(names)
        return "\n  ".join(lines)

    __str__ = show


class Choice(NamedTuple):
    """Says which of a source's tensors are loaded, and under which names."""

    ignore: Patterns
    only: Patterns
    strip_prefix: str | None
    rename: Mapping[str, str]
    key: str | None

    def wants(self, name: str) -> bool:
        is_kept = not self.only or any(matches(name, pattern) for pattern in listed(self.only))
        return is_kept and not any(matches(name, pattern) for pattern in listed(self.ignore))


class Tokens(NamedTuple):
    """Maps the rows of embeddings and heads to a vocabulary that has grown."""

    numbers: Sequence[int]
    """The new number of each of the source's tokens."""
    size: int | None = None
    """The size of the new vocabulary, if it is known."""

    def has_grown(self, old: list[int], new: list[int]) -> bool:
        if old[:1] != [len(self.numbers)] or old[1:] != new[1:] or not new:
            return False
        return new[0] > old[0] and self.size in (None, new[0])

    def grown(self, tensor: Tensor, size: int) -> Tensor:
        """Start a new token as the mean of the old, which hardly changes the predictions."""
        rows = tensor.float().mean(0).to(tensor.dtype).expand(size, *tensor.shape[1:]).clone()
        rows[list(self.numbers)] = tensor
        return rows


def _without_wrappers(name: str, own: Mapping[str, Tensor]) -> str:
    name = name.replace("_orig_mod.", "")
    while name not in own and name.startswith("module."):
        name = name.removeprefix("module.")
    return name


def _renamed(
    name: str, prefix: str | None, rename: Mapping[str, str], own: Mapping[str, Tensor]
) -> str:
    if prefix:
        start = f"{prefix.rstrip('.')}."
        name = name if name.startswith(start) else _without_wrappers(name, {})
        name = name.removeprefix(start)
    name = f".{_without_wrappers(name, own)}."
    for old, new in rename.items():
        start = f".{old}." if old else "."
        name = name.replace(start, f".{new}." if new else ".", -1 if old else 1)
    name = name.strip(".")
    path, dot, leaf = name.rpartition(".")
    modern = f"{path}{dot}{_OLD_NAMES.get(leaf, leaf)}"
    return modern if name not in own and modern in own else name


def load_pretrained(
    model: nn.Module,
    source: str | os.PathLike[str],
    *,
    ignore: Patterns = None,
    only: Patterns = None,
    strip_prefix: str | None = None,
    rename: Mapping[str, str] | None = None,
    key: str | None = None,
    checkpoint: str | int = "final",
    sha256: str | None = None,
    revision: str | None = None,
) -> LoadReport:
    """Copy in what fits, a tensor at a time. The arguments are those of the `pretrained` scheme."""
    where = str(Path(source).resolve()) if Path(source).exists() else os.fspath(source)
    files = find_files(where, checkpoint, sha256, revision)
    return load_files(
        model, files, str(source), Choice(ignore, only, strip_prefix, rename or {}, key)
    )


def load_files(
    model: nn.Module,
    files: list[Path],
    source: str,
    choice: Choice,
    tokens: Tokens | None = None,
    refuses_gaps: bool = False,
) -> LoadReport:
    """Load the chosen tensors. With `tokens`, those of a vocabulary that has grown fit too."""
    state = model.state_dict(keep_vars=True)
    own = {name.replace("_orig_mod.", ""): t for name, t in state.items() if isinstance(t, Tensor)}
    found: dict[str, tuple[Path, str, list[int]]] = {}
    for file in files:
        for theirs, shape in read_shapes(file, choice.key).items():
            name = _renamed(theirs, choice.strip_prefix, choice.rename, own)
            if name in found:
                raise UserError(f"{found[name][1]} and {theirs} in {source} would both be {name}.")
            found[name] = file, theirs, shape
    for pattern in (*listed(choice.ignore), *listed(choice.only)):
        is_of_task = pattern.partition(".")[0] == "task"
        if not is_of_task and not any(matches(name, pattern) for name in (*found, *own)):
            raise UserError(f"'{pattern}' matches no name. {suggest(pattern, [*own, *found])}")
    report = LoadReport()
    for name, (_, _, shape) in found.items():
        here = list(shape_of(own[name])) if name in own else None
        if not choice.wants(name):
            report.ignored.append(name)
        elif here is None:
            report.unexpected.append(name)
        elif here == shape or (tokens and tokens.has_grown(shape, here)):
            report.loaded.append(name)
        else:
            report.mis_shaped.append(f"{name} ({shape} there, {here} here)")
    untie_as_in(model, {name: found[name][:2] for name in report.loaded}, choice.key)
    own |= {
        name: each for name, each in model.named_parameters(remove_duplicate=False) if name in own
    }
    tied = {id(own[name]) for name in report.loaded}  # a tied weight is there under one name
    absent = [name for name in own if name not in found and id(own[name]) not in tied]
    report.missing = list(filter(choice.wants, absent))
    if not report.loaded:
        raise UserError(f"Nothing in {source} fits the model: {report}{_prefix_hint(report)}")
    for file in files:
        names = {found[name][1]: name for name in report.loaded if found[name][0] == file}
        for theirs, tensor in stream_tensors(file, choice.key, list(names)) if names else ():
            target = own[names[theirs]]
            has_grown = tokens and tensor.shape != shape_of(target)
            with torch.no_grad():
                assign(
                    target,
                    tokens.grown(tensor, shape_of(target)[0]) if tokens and has_grown else tensor,
                )
    if refuses_gaps:
        _refuse_gaps(report, own, {name: found[name][2] for name in report.unexpected}, source)
    return report


def _refuse_gaps(
    report: LoadReport, own: Mapping[str, Tensor], unused: Mapping[str, list[int]], source: str
) -> None:
    """Refuse weights that are neither loaded nor ignored, unless they are a new head's."""
    gaps = [*report.missing, *(each.rpartition(" ([")[0] for each in report.mis_shaped)]
    gaps = [name for name in gaps if not name.endswith("num_batches_tracked")]
    modules = unloaded_modules(gaps, report.loaded)
    refused = [
        modules[name]
        for name in gaps
        if not _is_head(modules[name], own)
        or (name in report.missing and _looks_renamed(modules[name], own, unused))
    ]
    if refused:
        ignore = ", ".join(dict.fromkeys(refused))
        raise UserError(
            f"{source} has no weights for a part of the model: {report}{_prefix_hint(report)}\n"
            "If they have other names there, give `pretrained` a `rename`. To train them from "
            f"scratch, add them to its ignore: [{ignore}]"
        )


def unloaded_modules(gaps: Sequence[str], loaded: Sequence[str]) -> dict[str, str]:
    """Return for each weight in `gaps` the outermost module around it that got no weights."""
    filled = {each for name in loaded for each in _prefixes(name)}
    return {name: next(each for each in _prefixes(name) if each not in filled) for name in gaps}


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def _is_head(module: str, own: Mapping[str, Tensor]) -> bool:
    """Return whether a module that got no weights is named as a head, or is a small last one."""
    if re.fullmatch(r"([^\d.]+\.)*[^.]*(head|classifier|pooler)[^.]*(\.\d+)*", module):
        return True
    sizes = {name: math.prod(shape_of(each)) for name, each in own.items()}
    inside = [name for name in own if module in _prefixes(name)]
    matrices = [name for name, each in own.items() if len(shape_of(each)) > 1]
    if not matrices or matrices[-1] not in inside:
        return False
    is_one_layer = not set(inside).intersection(matrices[:-1])
    is_small = "." not in module and 2 * sum(map(sizes.__getitem__, inside)) < sum(sizes.values())
    return is_one_layer or is_small


def _looks_renamed(module: str, own: Mapping[str, Tensor], unused: Mapping[str, list[int]]) -> bool:
    """Return whether the source has unused tensors of just the module's shapes."""
    shapes = (list(shape_of(each)) for name, each in own.items() if module in _prefixes(name))
    return all(shape in unused.values() for shape in shapes)


def _prefix_hint(report: LoadReport) -> str:
    def commonest(longer: list[str], shorter: list[str]) -> str | None:
        ends, found = set(shorter), Counter[str]()
        for parts in (name.split(".") for name in longer):
            found.update(
                ".".join(parts[:n]) for n in range(1, len(parts)) if ".".join(parts[n:]) in ends
            )
        return found.most_common(1)[0][0] if found else None

    if prefix := commonest(report.unexpected, report.missing):
        return f"\nTry strip_prefix: {prefix}"
    if prefix := commonest(report.missing, report.unexpected):
        return f"\nTry rename: {{'': {prefix}}}, which puts that in front."
    return ""
