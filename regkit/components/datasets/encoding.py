"""Compares how a dataset scales and numbers its samples with how a run's training data did."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch.utils.data import Subset

from regkit import UserError

if TYPE_CHECKING:
    from regkit.runs.forks import Inherited

_UNKNOWN = re.compile(r"[<\[_]+(unk|unknown|oov)[>\]_]+|(?-i:UNK)", re.IGNORECASE)
"""Matches the token that stands for all that a vocabulary lacks."""

Encoding = Mapping[str, Any]
"""A mapping with any of `classes`, `target_scales`, `vocabulary`, `fitted` and `tokenizer`."""


def describe(dataset: Any) -> dict[str, Any]:
    """Return the encoding that a dataset states in its attributes."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    found = {}
    for name in ("classes", "target_scales", "vocabulary", "fitted", "tokenizer"):
        with suppress(AttributeError, UserError):
            value = getattr(dataset, name)
            found[name] = value.tolist() if hasattr(value, "tolist") else value
    return found


def adopt(name: str, own: Any, inherited: "Inherited") -> Any:
    """Return the `classes` or `vocabulary` that a dataset should take in place of `own`, if any."""
    theirs = inherited.encoding.get(name)
    is_wanted = ("targets" if name == "classes" else name) in inherited.adopts
    if not (is_wanted and isinstance(theirs, str | list) and type(own) is type(theirs)):
        return None
    known = set(map(repr, theirs))
    new = [each for each in own if repr(each) not in known]
    if new and (name == "classes" or "new tokens" not in inherited.adopts):
        has_unknown = name == "vocabulary" and any(_UNKNOWN.fullmatch(str(e)) for e in theirs)
        return theirs if has_unknown else None
    adopted = theirs + "".join(new) if isinstance(theirs, str) else theirs + new
    return None if adopted == own else adopted


def hash_tokens(tokenizer: Any, size: int | None = None) -> str:
    """Hash a tokenizer's numbering of its tokens, or of the first `size`."""
    pairs = [pair for pair in tokenizer.get_vocab().items() if size is None or pair[1] < size]
    return hashlib.sha256(repr(sorted(pairs)).encode()).hexdigest()


def tokens_of(encoding: Encoding) -> list[Any]:
    """Return the vocabulary in the order of its numbers. It may be text, a list or a mapping."""
    vocabulary = encoding.get("vocabulary")
    if isinstance(vocabulary, Mapping):
        is_by_token = all(isinstance(number, int) for number in vocabulary.values())
        return sorted(vocabulary, key=vocabulary.__getitem__) if is_by_token else []
    return list(vocabulary) if isinstance(vocabulary, Sequence) else []


def classes_of(encoding: Encoding) -> list[Any]:
    classes = encoding.get("classes")
    return list(classes) if isinstance(classes, Sequence) else []


def misread_inputs(ours: Encoding, theirs: Encoding) -> str | None:
    """Say how inputs in our encoding would mean something else in theirs."""
    for number, (new, old) in enumerate(zip(tokens_of(ours), tokens_of(theirs), strict=False)):
        if new != old:
            return f"token {number} of the vocabulary is {new!r} here and {old!r} there"
    tokenizer, known = ours.get("tokenizer"), theirs.get("tokenizer")
    is_comparable = known and hasattr(tokenizer, "get_vocab")
    if known and is_comparable and hash_tokens(tokenizer, known["size"]) != known["sha256"]:
        return f"the tokenizer numbers its tokens differently from {known['source']}"
    new_columns, old_columns = map(_input_columns, (ours, theirs))
    for name in (each for each in new_columns if each in old_columns):
        if new_columns[name] != old_columns[name]:
            return f"the column '{name}' has another place, scaling or categories"
    return None


def _input_columns(encoding: Encoding) -> dict[str, Any]:
    fitted = encoding.get("fitted")
    columns = fitted.get("features", ()) if isinstance(fitted, Mapping) else ()
    return {
        column["name"]: (place, column.get("categories"), _rounded(column))
        for place, column in enumerate(columns)
    }


def _rounded(column: Mapping[str, Any]) -> str:
    return f"{column.get('offset', 0):.6g} {column.get('scale', 1):.6g}"


def misread_targets(ours: Encoding, theirs: Encoding) -> str | None:
    """Say how a target that both have is numbered or scaled differently. Others are new."""
    old = classes_of(theirs)
    for label, name in enumerate(classes_of(ours)):
        if old[label : label + 1] != [name] and name in old:
            return f"the class {name!r} has the label {label} here and {old.index(name)} there"
    scales = theirs.get("target_scales") or {}
    for name, scale in (ours.get("target_scales") or {}).items():
        if scales.get(name, list(scale)) != list(scale):
            return f"the target '{name}' has another scaling"
    return None
