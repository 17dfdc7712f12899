"""Reads YAML as Hydra does, keeping line numbers, and writes it so that it reads back the same."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import webencodings
import yaml

from regkit.config.hydra_values import HydraValues
from regkit.config.limits import SizeCounter, limits_of
from regkit.config.problems import BROKEN, ConfigError, Key, Origin, Problem
from regkit.config.tree import Tree

_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"^[-+]?(?:[0-9][0-9_]*\.?[0-9_]*|\.[0-9_]+)[eE][-+]?[0-9]+$")

# What a web page or a word processor leaves behind, and YAML takes for part of the text.
_ODD_SPACE = re.compile(r"^[\xa0\u200b\u3000]|:[\xa0\u3000]|[\xa0\u200b\u3000]$")
_CURLY = re.compile(r"^[\u2018\u201c\u201e].*[\u2019\u201c\u201d]$")


_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Base):  # type: ignore[misc]
    pass


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        flat = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence(f"{_TAG}seq", data, flow_style=flat)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # In any other style, PyYAML reads U+0085 back as a space.
        is_odd = "\x85" in data or _ODD_SPACE.search(data) or _CURLY.search(data)
        return self.represent_scalar(f"{_TAG}str", data, style='"' if is_odd else None)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)
for _each in (_Loader, _Dumper):
    _each.add_implicit_resolver(f"{_TAG}float", _EXPONENT, list("-+0123456789."))
_Loader.yaml_implicit_resolvers = {
    first: [pair for pair in resolvers if pair[0] not in (f"{_TAG}timestamp", f"{_TAG}value")]
    for first, resolvers in _Loader.yaml_implicit_resolvers.items()
}


def to_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def tree_to_yaml(tree: Tree) -> str:
    origins = [[list(key), at.label, str(at.folder)] for key, at in tree.origins.items()]
    hydra = asdict(tree.hydra) if tree.hydra else {}
    hydra.pop("sweeper", None)  # sweep.json has it, without its secrets
    return to_yaml(
        {"config": tree.data, "origins": origins, "hydra": hydra, "environment": tree.environment}
    )


def tree_from_yaml(text: str) -> Tree:
    saved = yaml.load(text, _Loader)
    origins = {tuple(key): Origin(label, Path(folder)) for key, label, folder in saved["origins"]}
    hydra = HydraValues(**saved.get("hydra", {}))
    return Tree(saved["config"], origins, hydra=hydra, environment=saved.get("environment", {}))


def _refuse(file: Path, line: int | None, message: str) -> ConfigError:
    return ConfigError([Problem((), message, Origin.in_file(file, line))])


def read_text(file: Path) -> str:
    counter = SizeCounter(limits_of(file))
    try:
        with file.open("rb") as stream:
            raw = stream.read(counter.limits.mebibytes * 2**20 + 1)
    except OSError as error:
        raise _refuse(file, None, f"It cannot be read: {error.strerror}.") from None
    counter.add(Origin.in_file(file), 0, len(raw))
    try:
        return str(webencodings.decode(raw, "utf-8", errors="strict")[0])
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _refuse(file, line, "This line is not UTF-8. Save the file as UTF-8.") from None


def read_yaml(file: Path) -> Tree:
    text = read_text(file)
    try:
        _refuse_early(text, file)
        loader = _Loader(text)
        root = loader.get_single_node()
        reader = _Reader(file, loader)
        reader.tree.data = {} if root is None else reader.read(root, ())
        return reader.tree
    except yaml.MarkedYAMLError as error:
        raise _explain(error, text, file) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _refuse(file, line, "This line holds a control character. Remove it.") from None


def _refuse_early(text: str, file: Path) -> None:
    # PyYAML builds nodes recursively and all at once, so this counts its flat events first.
    depth, values, counter = 0, 0, SizeCounter(limits_of(file))
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        values += isinstance(event, yaml.NodeEvent)
        # `values` counts keys too.
        if depth > counter.limits.levels or values > 2 * counter.limits.nodes:
            counter.nodes = values // 2
            line = event.start_mark.line + 1 if event.start_mark else None
            counter.add(Origin.in_file(file, line), depth)


def _explain(error: yaml.MarkedYAMLError, text: str, file: Path) -> ConfigError:
    mark = error.problem_mark or error.context_mark
    number = mark.line + 1 if mark else 1
    line = ([*text.splitlines(), ""][number - 1 :] or [""])[0]
    cause = f"{error.problem}"
    if "nesting depth" in cause:  # libyaml reads ahead, and has a limit of its own
        return _refuse(
            file, number, f"The config is over the limit of {limits_of(file).levels} levels."
        )
    if error.context_mark and error.context_mark.line + 1 != number:
        cause += f", {error.context} that starts on line {error.context_mark.line + 1}"
    if "\t" in line:
        fix = "YAML allows no tab here: use spaces."
    elif any("\xa0" in each for each in text.splitlines()[max(0, number - 2) : number]):
        fix = "This line or the one above has a no-break space (U+00A0): use a plain space."
    elif line.lstrip().startswith("```"):
        fix = "This is Markdown's fence around the config: delete it, and the closing one."
    elif "escape" in cause or "hex" in cause:
        fix = "Inside double quotes a backslash starts an escape: use single quotes."
    elif "${" in line and re.search(r"[\[{].*\$\{", line):
        fix = 'Inside [...] or {...} an interpolation needs quotes: "${...}".'
    elif "alias" in cause or re.search(r"[:\[,-] *\*", line):
        fix = 'A value that starts with * needs quotes: "*.bias".'
    elif "document" in cause:
        fix = "A config is one YAML document: remove the second ---."
    else:
        fix = "Check the indent, quotes and brackets of this line and the one above."
    return _refuse(file, number, f"This is not valid YAML: {cause}.\n  {line.strip()[:120]}\n{fix}")


class _Reader:
    def __init__(self, file: Path, loader: _Loader) -> None:
        self.file, self.loader = file, loader
        self.tree = Tree(None, {(): Origin.in_file(file)}, limits=limits_of(file))
        self.counter = SizeCounter(self.tree.limits, "aliases expanded")
        self.merged = SizeCounter(self.tree.limits, "aliases expanded")
        """Counts the keys that `<<` merges in, which take time even if they are overwritten."""

    def read(self, node: yaml.Node, key: Key) -> Any:
        size = len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        size += len(key[-1]) if key and isinstance(key[-1], str) else 0
        self.counter.add(self.tree.origins[key], len(key), size)
        if isinstance(node, yaml.MappingNode):
            return dict(
                self._child(key, *pair) for pair in self._pairs(node, key, len(key)).items()
            )
        if isinstance(node, yaml.SequenceNode):
            return [self._child(key, i, (item, item))[1] for i, item in enumerate(node.value)]
        return self._scalar(node, key)

    def _child(self, key: Key, name: Any, nodes: tuple[yaml.Node, yaml.Node]) -> tuple[Any, Any]:
        label = f"{self.tree.origins[()].label}:{nodes[0].start_mark.line + 1}"
        self.tree.origins[(*key, name)] = Origin(label, self.file.parent)
        return name, self.read(nodes[1], (*key, name))

    def _pairs(
        self, node: yaml.Node, key: Key, depth: int
    ) -> dict[Any, tuple[yaml.Node, yaml.Node]]:
        bases = []
        own: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
        for name_node, value in node.value:
            line = name_node.start_mark.line + 1
            if name_node.tag == f"{_TAG}merge":
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(base, yaml.MappingNode):
                        raise _refuse(self.file, line, "<< takes a mapping, or a list of them.")
                    self.merged.nodes += len(base.value)
                    self.merged.add(self.tree.origins[key], depth + 1)
                    bases.append(self._pairs(base, key, depth + 1))
                continue
            if not isinstance(name_node, yaml.ScalarNode):
                raise _refuse(self.file, line, "A key has to be plain text.")
            self._refuse_lookalikes(name_node)
            name = name_node.value
            name = int(name) if name_node.tag == f"{_TAG}int" and name.isdecimal() else name
            if name in own:
                first = own[name][0].start_mark.line + 1
                message = f"This key is a duplicate of the one on line {first}. Keep one of them."
                origin = Origin.in_file(self.file, line)
                self.tree.problems.append(Problem((*key, name), message, origin))
            own[name] = (name_node, value)
        return {name: pair for each in (*bases[::-1], own) for name, pair in each.items()}

    def _refuse_lookalikes(self, node: yaml.Node) -> None:
        if node.value.isascii() or getattr(node, "style", None):
            return
        line = node.start_mark.line + 1
        if _ODD_SPACE.search(node.value):
            fix = "a no-break space, or another odd one. Use a plain space, or quote the text."
            raise _refuse(self.file, line, f"{node.value!r} holds {fix}")
        if _CURLY.search(node.value):
            fix = 'Use straight ones, "...", in their place or around them.'
            raise _refuse(
                self.file, line, f"To YAML the curly quotes of {node.value} are text. {fix}"
            )

    def _scalar(self, node: yaml.Node, key: Key) -> Any:
        self._refuse_lookalikes(node)
        text = node.value
        if node.tag.removeprefix(_TAG) not in ("null", "bool", "int", "float", "str"):
            self.tree.report(key, f"The tag {node.tag} is not supported. Write a plain value.")
            return BROKEN
        try:
            value = self.loader.construct_object(node)
        except (ValueError, KeyError):
            self.tree.report(key, f"'{text}' does not fit its tag {node.tag}.")
            return BROKEN
        if type(value) in (int, float) and ":" in text:
            self.tree.report(
                key,
                f"YAML reads an unquoted {text} as the number {value}. "
                f'Quote it, "{text}", or give a duration with a unit, such as 90m.',
            )
            return BROKEN
        if type(value) is int and re.fullmatch(r"[-+]?0[0-9]+", text) and value != int(text):
            self.tree.report(
                key, f"YAML reads {text} as octal, {value}. Drop the leading zero, or quote it."
            )
            return BROKEN
        return value
