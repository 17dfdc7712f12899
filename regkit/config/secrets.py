"""Knows which values may be secret, and takes them out of text."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator
from urllib.parse import unquote

URL_VARIABLE = "REGKIT_SECRET_"
"""Begins the name of a variable that carries a URL's credentials or query to the ranks."""
LOST = "(not stored)"
"""Stands for such a variable that is no longer set."""
INTERPOLATION = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*oc\.env:\s*([^\s,${}]+)\s*(?:,([^{}]*)\}|\})?")
"""Has the variable's name and its default."""
_SECRET_NAME = re.compile(
    r"PASSW(OR)?D|PASSPHRASE|SECRET|APIKEY|CREDENTIAL|TOKEN(?![A-Z])"
    r"|(?<![A-Z])(KEY|PASS|PWD|PW|PAT|AUTH|PIN$)(?![A-Z])"
)
_BOOLEAN_OR_NUMBER = re.compile(
    r"true|false|yes|no|on|off|[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE
)
_URL = re.compile(
    # A name without a password counts only over HTTP, where it may be a token.
    r"""(?P<scheme>\w{1,20}://)"""
    r"""(?:(?P<credentials>[^\s/'"]+|[^\s/:'"]*:(?!\d+/)[^\s@'"]{1,200})@)?"""
    r"""(?P<place>[^\s?#'"<>]*)(?:\?(?P<query>[^\s#'"<>]+))?"""
)
_PUBLIC_QUERY = re.compile(r"(&?\w+=(true|false|\d{1,3}))+|[^=]{1,15}", re.IGNORECASE)
"""Such as `download=true`, or the rest of a glob."""
_TYPED_VALUE = re.compile(r"(?<=[=:])(?!(true|false|\d{1,3})(&|$))[^=:&${}]+(?=&|$)(?![^{]*\})")
"""A password or a parameter's value that stands beside an interpolation."""
_SHORTEST = 6
"""A shorter value would match all over a log."""
_read_by_config: set[str] = set()


@functools.cache
def is_secret(variable: str) -> bool:
    """Return whether its name marks a variable as secret."""
    return variable != "PWD" and bool(_SECRET_NAME.search(variable.upper()))


def is_plain(text: str, folder: str | os.PathLike[str] = ".") -> bool:
    """Return whether a value is a boolean, a number or an existing path, which may be stored."""
    path = os.path.join(folder, os.path.expanduser(text.replace("\0", " ")))
    return bool(text and (_BOOLEAN_OR_NUMBER.fullmatch(text.strip()) or os.path.exists(path)))


def watch(variable: str) -> None:
    """From now on, blank this variable's value whatever its name."""
    _read_by_config.add(variable)


def check_value(*texts: str) -> str:
    """Return 16 bits: enough to notice a change, while countless passwords share each."""
    return hashlib.sha256(os.fsencode("\n".join(texts))).hexdigest()[:4]


def filled_in(text: str) -> str:
    """Replace each `${oc.env:NAME}` by its value or its default, without importing OmegaConf."""

    def value(found: re.Match[str]) -> str:
        default = found[0] if found[2] is None else found[2].strip(" '\"")
        return os.environ.get(found[1], default)

    return INTERPOLATION.sub(value, text)


def redact(text: str) -> str:
    """Blank secrets, what a config has read from the environment, and private parts of URLs."""
    pattern, names = _blanking(tuple(_hidden_values(with_watched=True)))
    text = pattern.sub(
        lambda m: f"${{oc.env:{names[m.lastindex - 1]}}}" if m.lastindex else m[0], text
    )
    return _URL.sub(functools.partial(_without_private_parts, keeps=False), text)


def conceal(text: str, with_watched: bool = False) -> str:
    """Replace secrets and private parts of URLs by interpolations that give them back.

    This sets a variable for each part of a URL, which the processes started from here inherit.
    """
    values = {v: name for name, v in _hidden_values(with_watched) if len(v) >= _SHORTEST}
    longest_first = map(re.escape, sorted(values, key=len, reverse=True))
    # Backslashes in front of an interpolation are doubled, or the last would escape it.
    pattern = rf"\$\{{oc\.env:\w+\}}|(\\*)({'|'.join(longest_first) or '(?!)'})"
    text = re.sub(
        pattern, lambda m: f"{m[1] * 2}${{oc.env:{values[m[2]]}}}" if m[2] else m[0], text
    )
    return _URL.sub(functools.partial(_without_private_parts, keeps=True), text)


def _hidden_values(with_watched: bool) -> Iterator[tuple[str, str]]:
    for name in os.environ:
        is_read = name in _read_by_config
        # conceal() gives a URL's part its name by its place, which an equal one may not share.
        if name.startswith(URL_VARIABLE) and not with_watched:
            continue
        if is_secret(name):
            if is_read or not os.path.exists(os.environ[name]):
                yield name, os.environ[name]
        elif with_watched and is_read and not is_plain(os.environ[name]):
            yield name, os.environ[name]


@functools.lru_cache(maxsize=1)
def _blanking(values: tuple[tuple[str, str], ...]) -> tuple[re.Pattern[str], list[str]]:
    """Return a pattern with a group for each text to blank, and the variable of each group."""
    found: dict[str, tuple[str, str]] = {}
    for name, value in values:
        # A library may show one line of a key, or the password from a connection string.
        lines = re.findall(r"(?m)^\s*(\S.{15,})$", value)
        inner = re.findall(r":([^\s:/@]{6,})(?:@|$)|=([^\s&;]{8,})", value)
        for text in (value.strip(), *lines, *(unquote(one or other) for one, other in inner)):
            if len(text) >= _SHORTEST:
                found[text] = name, _any_spelling(text)
            elif text and is_secret(name) and name in _read_by_config:
                found[text] = name, rf"(?<![\w.]){_any_spelling(text)}(?!\w|\.\d)"
    ranked = [found[text] for text in sorted(found, key=len, reverse=True)]
    groups = (f"({pattern})" for _, pattern in ranked)
    return re.compile("|".join([r"\$\{oc\.env:\w+\}", *groups])), [name for name, _ in ranked]


def _any_spelling(text: str) -> str:
    """Return a pattern for the text as it is, percent-encoded, or escaped as by repr or JSON."""

    def spellings(character: str) -> str:
        if character.isascii() and character.isalnum():
            return character
        encoded = "".join(f"%(?:25)?{byte:02x}" for byte in os.fsencode(character))
        escaped = {character, f"\\{character}", repr(os.fsencode(character))[2:-1]}
        escaped |= {ascii(character)[1:-1], json.dumps(character)[1:-1]}
        escaped |= {"+"} if character == " " else set()
        literal = map(re.escape, sorted(escaped, key=len, reverse=True))
        return f"(?:(?i:{encoded})|{'|'.join(literal)})"

    return "".join(map(spellings, text))


def _without_private_parts(url: re.Match[str], keeps: bool) -> str:
    scheme, credentials, place, query = url.group("scheme", "credentials", "place", "query")

    def hidden(part: str) -> str:
        if "${" in part:
            return _TYPED_VALUE.sub(lambda value: hidden(value[0]), part)
        return f"${{oc.env:{_variable_for(scheme + place, part)}}}" if keeps else "***"

    if credentials and (":" in credentials or "http" in scheme.lower()):
        credentials = hidden(credentials)
    if query and not _PUBLIC_QUERY.fullmatch(query):
        query = hidden(query)
    return (
        f"{scheme}{f'{credentials}@' if credentials else ''}{place}{f'?{query}' if query else ''}"
    )


def _variable_for(address: str, part: str) -> str:
    name = f"{URL_VARIABLE}{check_value(address)}{check_value(address, part)}".upper()
    while os.environ.setdefault(name, part) != part:  # another part has the same check value
        name += "0"
    return name
