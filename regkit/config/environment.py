"""Notices when a variable that a saved config reads again at each start has changed."""

import os
import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from regkit.config.problems import Key, dotted
from regkit.config.secrets import INTERPOLATION, check_value, filled_in, is_secret
from regkit.config.tree import Tree, walk

CHECKS = "_environment_"
"""The key under which config.yaml has a check value for each such variable."""
HOW_IT_RUNS = ("name", "launcher", "loggers", "debug", "profiler", "mirror")
"""The keys that have no part in a result."""


def variables_in(value: Any) -> list[str]:
    return [found[1] for found in INTERPOLATION.finditer(value)] if isinstance(value, str) else []


def uses(config: Any, within: Key = (), secrets: Collection[str] = ()) -> dict[str, list[Key]]:
    """Return the keys that read each variable that may not change unnoticed.

    A secret may, unless it is among `secrets`: it stands for text that the user gave as it is.
    """
    found: dict[str, list[Key]] = {}
    for key, value in walk(config, within):
        for name in variables_in(value):
            if name in secrets or not is_secret(name):
                found.setdefault(name, []).append(key)
    # An entry of `vars` counts where it is used, if it is.
    found = {n: [key for key in keys if key[0] != "vars"] or keys for n, keys in found.items()}
    found = {n: [key for key in keys if key[0] not in HOW_IT_RUNS] for n, keys in found.items()}
    return {name: keys for name, keys in found.items() if keys}


def checked_uses(config: dict[str, Any]) -> dict[str, list[Key]]:
    """Return `uses` for a saved config, including the secrets that it has a check value for."""
    return uses(config, secrets=config.get(CHECKS) or ())


def passed_to_parts(config: dict[str, Any]) -> set[str]:
    """Return the variables whose values a part with state may get."""
    read = {name for _, value in walk(config) for name in variables_in(value)}
    return {name for name in read if is_secret(name)} | uses(config).keys()


def still_gives(saved: Any, value: Any, checks: Mapping[str, str]) -> bool:
    """Return whether a saved interpolation has unchanged variables, and resolves to `value`."""
    names = variables_in(saved)
    if not names or any(checks.get(name) != _check_of(name) for name in names):
        return False
    return value in (filled_in(saved), os.path.realpath(os.path.expanduser(filled_in(saved))))


def _check_of(name: str) -> str:
    return check_value(name, os.environ[name]) if name in os.environ else "unset"


def with_checks(config: dict[str, Any], secrets: Collection[str]) -> dict[str, Any]:
    checks = {name: _check_of(name) for name in uses(config, secrets=secrets)}
    rest = {key: value for key, value in config.items() if key != CHECKS}
    return rest | ({CHECKS: checks} if checks else {})


def report_changes(tree: Tree, saved: Any, within: Key = ()) -> None:
    """Report each key of `saved` whose variable has changed, unless an override has set it."""
    for name, keys in uses(saved, within, tree.environment).items():
        if tree.environment.get(name, _check_of(name)) == _check_of(name):
            continue
        texts = dict(walk(saved, within))
        for key in (each for each in keys if not tree.origin(each).is_override):
            text = texts[key]
            if os.environ.get(name, "").startswith(("/", "~")):  # it was relative to a folder
                text = re.sub(rf"^/[^$]*/(?=\$\{{oc\.env:{re.escape(name)}\b)", "", text)
            override = shlex.quote(f'{dotted(key)}="{text}"')
            tree.report(
                key,
                f"${name} has changed since this config was saved. Set it as it was or, to go on "
                f"with the new value, add the override {override}",
            )
