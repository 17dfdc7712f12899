"""Lets a group's file keep `${paths.data_dir}` when the experiment has put `paths` under `vars`."""

import re
from typing import Any

from regkit.config.problems import Key, Origin
from regkit.config.tree import Tree, split_key, walk

# An unescaped `${`, and then a whole key, or the part of one before an inner interpolation.
_ABSOLUTE = re.compile(r"((?<!\\)(?:\\\\)*\$\{\s*)(\w[\w\-.\[\]]*)(?=\s*\}|(?<=[.\[])\$\{)")
_MOST_HOPS = 64


def point_at_vars(tree: Tree) -> None:
    """Rewrite `${key}` as `${vars.key}` where the key exists only under `vars`.

    References in the experiment file and in overrides are left as they are.
    """

    def redirected(found: re.Match[str]) -> str:
        key = split_key(found[2])
        has_moved = not _may_hold(tree, key) and _may_hold(tree, ("vars", *key))
        return f"{found[1]}vars.{found[2]}" if has_moved else found[0]

    own = _file_of(tree.origin(()))
    for key, text in walk(tree.data) if isinstance(tree.get(("vars",)), dict) else ():
        if isinstance(text, str) and "${" in text:
            origin = tree.origin(key)
            if _file_of(origin) != own and not origin.is_override:
                tree.get(key[:-1])[key[-1]] = _ABSOLUTE.sub(redirected, text)


def _file_of(origin: Origin) -> str:
    return re.sub(r":\d+$", "", origin.label)


def _may_hold(tree: Tree, key: Key, hops: int = 0) -> bool:
    """Return whether the tree has `key`; also True if only resolving could tell."""
    node: Any = tree.data
    for length, part in enumerate(key):
        if isinstance(node, str) and "${" in node:
            is_plain = node.count("${") == 1 and node.endswith("}") and hops < _MOST_HOPS
            target = tree.reference_at(key[:length]) if is_plain else None
            if target is None or tree.get(target) is None:
                return True
            return _may_hold(tree, (*target, *key[length:]), hops + 1)
        if isinstance(node, list):
            return True
        if not isinstance(node, dict) or not (part in node or str(part) in node):
            return False
        node = node.get(part, node.get(str(part)))
    return True
