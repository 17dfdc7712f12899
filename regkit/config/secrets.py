"""Knows which values may be secret, and takes them out of text."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import unquote

from regkit.registry.errors import UserError

URL_VARIABLE = "REGKIT_SECRET_"
"""Begins the name of a variable that carries a URL's credentials or query to the ranks."""
INTERPOLATION = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*oc\.env:\s*([^\s,${}]+)\s*(?:,([^{}]*)\}|\})?")
"""Matches `${oc.env:...}`. Its groups are the variable's name and its default."""
_SECRET_NAME = re.compile(
    r"PASSW(OR)?D|PASSPHRASE|PASSCODE|SECRET|CREDENTIAL"
    r"|(TOKEN|PWD|(?<!BY)(?<!COM)PASS|(API|ACCESS|PRIVATE)KEY)(?![A-Z])"  # as the end of a word
    r"|(?<![A-Z])(KEY|PW|PAT|AUTH|PIN$)(?![A-Z])"
)
_BOOLEAN_OR_NUMBER = re.compile(
    r"true|false|yes|no|on|off|[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE
)
_URL = re.compile(
    r"""(?P<scheme>\w{1,20}://)"""
    # A password may hold a slash or a quote, unless what follows the colon is a web server's port.
    r"""(?:(?P<credentials>[^\s/'"]+"""
    r"""|[^\s/:'"]*:(?!(?:80|443|\d{4,5})[/'"])[^\s@]{1,200})@)?"""
    r"""(?P<place>[^\s?;#'"<>]*(?:(?: [^\s?;:#'"<>]+){1,5}(?=\?\w+=))?)"""
    r"""(?:(?P<separator>[?;])(?P<query>[^\s#'"<>]+))?"""
)
_HAS_USER_NAMES = re.compile(r"ssh|ftp|abfs|wasb|sql|postgres", re.IGNORECASE)
"""Under any other scheme, a name without a password may be a token."""
_PUBLIC_QUERY = re.compile(
    r"(&?\w+=(true|false|\d{1,3}))+|\?*([._-][\w.?*-]{1,14})?", re.IGNORECASE
)
"""Matches a query that holds no secret, such as `download=true` or the rest of a glob."""
_TYPED_VALUE = re.compile(r"(?<=[=:])(?!(true|false|\d{1,3})(&|$))[^=:&${}]+(?=&|$)(?![^{]*\})")
"""A password or a parameter's value that stands beside an interpolation."""
_SHORTEST, _SHORTEST_PASSWORD = 6, 4
"""A shorter value would match all over a log. The second is for a secret that a config reads."""
_read_by_config: set[str] = set()
_in_state: dict[str, str] = {}


@functools.cache
def is_secret(variable: str) -> bool:
    """Return whether its name marks a variable as secret."""
    return variable not in ("PWD", "OLDPWD") and bool(_SECRET_NAME.search(variable.upper()))


def is_plain(text: str, folder: str | os.PathLike[str] = ".") -> bool:
    """Return whether a value is a boolean, a number or an existing path, which may be stored."""
    path = os.path.join(folder, os.path.expanduser(text.replace("\0", " ")))
    return bool(text and (_BOOLEAN_OR_NUMBER.fullmatch(text.strip()) or os.path.exists(path)))


def watch(variable: str) -> None:
    """From now on, blank this variable's value whatever its name."""
    _read_by_config.add(variable)


def check_value(*texts: str) -> str:
    """Return a 16-bit hash: enough to notice a change, and too short to identify a password."""
    return hashlib.sha256(os.fsencode("\n".join(texts))).hexdigest()[:4]


def filled_in(text: str) -> str:
    """Replace each `${oc.env:NAME}` by its value or its default, without importing OmegaConf."""

    def value(found: re.Match[str]) -> str:
        default = found[0] if found[2] is None else found[2].strip(" '\"")
        return os.environ.get(found[1], default)

    return INTERPOLATION.sub(value, text)


def redact(text: str) -> str:
    """Blank secrets, variables that a config has read, and private parts of URLs in log text."""
    pattern, names = _redaction_pattern(tuple(_hidden_values(with_watched=True)))

    def blanked(found: re.Match[str]) -> str:
        if not found.lastindex:
            return found[0]
        name = names[found.lastindex - 1]
        is_public = not is_secret(name) and _is_in_existing_path(text, *found.span())
        return found[0] if is_public else f"${{oc.env:{name}}}"

    blanked_text = pattern.sub(blanked, text)
    return _URL.sub(functools.partial(_without_private_parts, as_variables=False), blanked_text)


def _is_in_existing_path(text: str, start: int, end: int) -> bool:
    """Return whether the span lies in a path such as runs/NAME, which advice has to spell out."""
    before = re.split(r"[^\w./~-]", text[max(0, start - 500) : start])[-1]
    path = before + text[start:end] + re.split(r"[^\w./~-]", text[end : end + 500])[0]
    return os.path.exists(path.rstrip("."))


def conceal(text: str, with_watched: bool = False) -> str:
    """Replace the secrets in a config or a script by interpolations that give them back.

    That includes the private parts of URLs. Each gets a variable, which the processes started from
    here inherit. `with_watched` also replaces the other values that a config has read.
    """
    values = {v: name for name, v in _hidden_values(with_watched) if len(v) >= _shortest(name)}
    longest_first = map(re.escape, sorted(values, key=len, reverse=True))
    # Backslashes in front of an interpolation are doubled, or the last would escape it.
    pattern = rf"\$\{{oc\.env:\w+\}}|(\\*)({'|'.join(longest_first) or '(?!)'})"
    text = re.sub(
        pattern, lambda m: f"{m[1] * 2}${{oc.env:{values[m[2]]}}}" if m[2] else m[0], text
    )
    return _URL.sub(functools.partial(_without_private_parts, as_variables=True), text)


@contextmanager
def kept_out_of_state(variables: Iterable[str]) -> Iterator[None]:
    """Make `split_at_variables` find these variables' values, and parts of them, in the block."""
    before = dict(_in_state)
    for name in variables:
        value = os.environ.get(name, "")
        for number, text in enumerate([value, *_pieces_of(value)]):
            if len(text) >= _shortest(name) and (is_secret(name) or not is_plain(text)):
                _in_state.setdefault(text, f"{name} {number}")
    try:
        yield
    finally:
        _in_state.clear()
        _in_state.update(before)


def split_at_variables(text: str) -> list[str]:
    """Split text into literal pieces and, between them, references to the values of variables."""
    if not any(value in text for value in _in_state):
        return [text]
    longest_first = map(re.escape, sorted(_in_state, key=len, reverse=True))
    pieces = re.split(f"({'|'.join(longest_first)})", text)
    return [_in_state[each] if position % 2 else each for position, each in enumerate(pieces)]


def joined_with_variables(pieces: list[str]) -> str:
    """Undo `split_at_variables`."""

    def value_of(reference: str) -> str:
        name, number = reference.rsplit(" ", 1)
        with suppress(LookupError):
            return [os.environ[name], *_pieces_of(os.environ[name])][int(number)]
        raise UserError(f"The checkpoint leaves out the value of ${name}. Set it as it was.")

    return "".join(value_of(each) if position % 2 else each for position, each in enumerate(pieces))


def _shortest(variable: str) -> int:
    return _SHORTEST_PASSWORD if variable in _read_by_config and is_secret(variable) else _SHORTEST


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
def _redaction_pattern(values: tuple[tuple[str, str], ...]) -> tuple[re.Pattern[str], list[str]]:
    """Return a pattern with a group for each text to blank, and the variable of each group."""
    found: dict[str, tuple[str, str]] = {}
    for name, value in values:
        for text in (value.strip(), *_pieces_of(value)):
            if len(text) >= _SHORTEST:
                found[text] = name, _any_spelling(text)
            elif len(text) >= _shortest(name):
                found[text] = name, rf"(?<![\w.]){_any_spelling(text)}(?!\w|\.\d)"
    ranked = [found[text] for text in sorted(found, key=len, reverse=True)]
    groups = (f"({pattern})" for _, pattern in ranked)
    return re.compile("|".join([r"\$\{oc\.env:\w+\}", *groups])), [name for name, _ in ranked]


def _pieces_of(value: str) -> Iterator[str]:
    """Yield what may be shown alone: a key's line, a URL's password or path, an item of JSON."""
    yield from re.findall(r"(?m)^\s*(\S.{15,})$", value)
    yield from map(unquote, re.findall(r":([^\s:/@]{6,})(?:@|$)", value))
    yield from map(unquote, re.findall(r"=([^\s&;]{8,})", value))
    yield from re.findall(r"://[^/\s]+(/[^\s?#]{12,})", value)  # as of a webhook
    if value.lstrip().startswith(("{", "[")):
        items = re.findall(r"""(?:"((?:\\.|[^"\\])*)"|'([^']*)'|([^\s,:{}\[\]]+))(\s*:)?""", value)
        for *spellings, is_key in items:
            text = max(spellings, key=len)
            yield from [text] if len(text) >= _SHORTEST and not is_key else ()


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


def _without_private_parts(url: re.Match[str], as_variables: bool) -> str:
    scheme, credentials, place, query = url.group("scheme", "credentials", "place", "query")

    def hidden(part: str) -> str:
        if "${" in part:
            return _TYPED_VALUE.sub(lambda value: hidden(value[0]), part)
        return f"${{oc.env:{_variable_for(scheme + place, part)}}}" if as_variables else "***"

    if credentials and (":" in credentials or not _HAS_USER_NAMES.search(scheme)):
        credentials = hidden(credentials)
    if query and not _PUBLIC_QUERY.fullmatch(query):
        query = hidden(query)
    login = f"{credentials}@" if credentials else ""
    return f"{scheme}{login}{place}{url['separator'] or ''}{query or ''}"


def _variable_for(address: str, part: str) -> str:
    name = f"{URL_VARIABLE}{check_value(address)}{check_value(address, part)}".upper()
    while os.environ.setdefault(name, part) != part:  # another part has the same check value
        name += "0"
    return name
