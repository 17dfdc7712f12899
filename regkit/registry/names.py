"""Displays, compares and suggests names."""

import difflib
import re
import unicodedata
from collections.abc import Iterable

_WORD_BOUNDARY = re.compile(
    r"(?<=[a-z0-9])(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"
)
_MOST_LISTED = 40
_SEPARATORS = re.compile(r"[-_\s]+")


def display_name(name: str) -> str:
    """Convert to kebab case: `ImageNetDataset` and `image_net dataset` give `image-net-dataset`."""
    return _SEPARATORS.sub("-", _WORD_BOUNDARY.sub("-", name)).strip("-").lower()


def lookup_key(name: str) -> str:
    return _SEPARATORS.sub("", name.lower()).casefold()


def is_reference(name: str) -> bool:
    """Return whether this is `file.py:Attr` or `package.module:Attr`, not a registered name."""
    return ":" in name


def near_matches(name: str, choices: Iterable[str]) -> list[str]:
    by_key = {lookup_key(choice): choice for choice in choices}
    key = lookup_key(unicodedata.normalize("NFKC", name))  # full-width letters
    if key in by_key:
        return [by_key[key]]
    close = difflib.get_close_matches(key, by_key, n=3)
    close += [other for other in by_key if len(key) > 2 and key in other and other not in close]
    return [by_key[match] for match in close[:3]]


def suggest(name: str, choices: Iterable[str]) -> str:
    """Return the hint that follows an unknown name: near matches, then all the choices."""
    choices = list(choices)
    matches = " or ".join(f"'{match}'" for match in near_matches(name, choices))
    more = f" and {len(choices) - _MOST_LISTED} more" if len(choices) > _MOST_LISTED else ""
    listed = f"Choices: {', '.join(choices[:_MOST_LISTED]) or 'none'}{more}."
    return f"Did you mean {matches}? {listed}" if matches else listed
