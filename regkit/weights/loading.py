"""Loads other people's weights into a model, and says what fitted."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from regkit.kinds.selection import Patterns, listed, matches
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.weights.reading import read_shapes, stream_tensors
from regkit.weights.shards import assign, shape_of
from regkit.weights.sources import find_files

_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
_superseded: list[bool] = []


@contextmanager
def superseded(is_so: bool = True) -> Iterator[None]:
    """Inside, a model is built whose weights will all be replaced, so none need be fetched."""
    _superseded.append(is_so)
    try:
        yield
    finally:
        _superseded.pop()


def is_superseded() -> bool:
    return bool(_superseded) and _superseded[-1]


@dataclass
class LoadReport:
    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """In the model, and not in the source."""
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
    state = model.state_dict(keep_vars=True)
    own = {name.replace("_orig_mod.", ""): t for name, t in state.items() if isinstance(t, Tensor)}
    found: dict[str, tuple[Path, str, list[int]]] = {}
    for file in find_files(where, checkpoint, sha256, revision):
        for theirs, shape in read_shapes(file, key).items():
            name = _renamed(theirs, strip_prefix, rename or {}, own)
            if name in found:
                raise UserError(f"{found[name][1]} and {theirs} in {source} would both be {name}.")
            found[name] = file, theirs, shape
    for pattern in (*listed(ignore), *listed(only)):
        if not any(matches(name, pattern) for name in (*found, *own)):
            raise UserError(f"'{pattern}' matches no name. {suggest(pattern, [*own, *found])}")

    def is_wanted(name: str) -> bool:
        is_kept = not only or any(matches(name, pattern) for pattern in listed(only))
        return is_kept and not any(matches(name, pattern) for pattern in listed(ignore))

    report = LoadReport()
    for name, (_, _, shape) in found.items():
        if not is_wanted(name):
            report.ignored.append(name)
        elif name not in own:
            report.unexpected.append(name)
        elif list(shape_of(own[name])) != shape:
            report.mis_shaped.append(f"{name} ({shape} there, {list(shape_of(own[name]))} here)")
        else:
            report.loaded.append(name)
    tied = {id(own[name]) for name in report.loaded}  # a tied weight is there under one name
    report.missing = [n for n in own if n not in found and is_wanted(n) and id(own[n]) not in tied]
    if not report.loaded:
        raise UserError(f"Nothing in {source} fits the model: {report}{_prefix_hint(report)}")
    _copy_in({name: found[name][:2] for name in report.loaded}, own, key)
    return report


@torch.no_grad()
def _copy_in(
    wanted: dict[str, tuple[Path, str]], own: Mapping[str, Tensor], key: str | None
) -> None:
    for file in dict.fromkeys(file for file, _ in wanted.values()):
        names = {theirs: name for name, (at, theirs) in wanted.items() if at == file}
        for theirs, tensor in stream_tensors(file, key, list(names)):
            assign(own[names[theirs]], tensor)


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
