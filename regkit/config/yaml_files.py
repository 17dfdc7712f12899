"""Reads YAML as Hydra does, keeping line numbers, and writes it so that it reads back the same."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from regkit.config.problems import BROKEN, ConfigError, Key, Origin, Problem
from regkit.config.tree import MAX_DEPTH, MAX_NODES, Tree

MAX_BYTES = 2**20
_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"^[-+]?(?:[0-9][0-9_]*\.?[0-9_]*|\.[0-9_]+)[eE][-+]?[0-9]+$")


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        flat = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence(f"{_TAG}seq", data, flow_style=flat)


_Dumper.add_representer(list, _Dumper.represent_list)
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
    return to_yaml({"config": tree.data, "origins": origins})


def tree_from_yaml(text: str) -> Tree:
    saved = yaml.load(text, _Loader)
    origins = {tuple(key): Origin(label, Path(folder)) for key, label, folder in saved["origins"]}
    return Tree(saved["config"], origins)


def _refuse(file: Path, line: int | None, message: str) -> ConfigError:
    return ConfigError([Problem((), message, Origin.in_file(file, line))])


def read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise _refuse(file, None, f"It cannot be read: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise _refuse(file, None, "It is over the limit of 1 MiB. Keep data in files of its own.")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise _refuse(file, line, "This line is not UTF-8. Save the file as UTF-8.") from None


def read_yaml(file: Path) -> Tree:
    text = read_text(file)
    try:
        _refuse_deep_nesting(text, file)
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


def _refuse_deep_nesting(text: str, file: Path) -> None:
    # PyYAML builds nodes recursively, so this looks at its flat stream of events first.
    depth = 0
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            message = f"The config is over the limit of {MAX_DEPTH} levels."
            raise _refuse(file, event.start_mark.line + 1 if event.start_mark else None, message)


def _explain(error: yaml.MarkedYAMLError, text: str, file: Path) -> ConfigError:
    mark = error.problem_mark or error.context_mark
    number = mark.line + 1 if mark else 1
    line = ([*text.splitlines(), ""][number - 1 :] or [""])[0]
    cause = f"{error.problem}"
    if "nesting depth" in cause:  # libyaml reads ahead, and has a limit of its own
        return _refuse(file, number, f"The config is over the limit of {MAX_DEPTH} levels.")
    if error.context_mark and error.context_mark.line + 1 != number:
        cause += f", {error.context} that starts on line {error.context_mark.line + 1}"
    if "\t" in line:
        fix = "YAML allows no tab here: use spaces."
    elif any("\xa0" in each for each in text.splitlines()[max(0, number - 2) : number]):
        fix = "This line or the one above has a no-break space (U+00A0): use a plain space."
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
        self.tree = Tree(None, {(): Origin.in_file(file)})
        self.nodes = 0

    def read(self, node: yaml.Node, key: Key) -> Any:
        self._count(node, len(key))
        if isinstance(node, yaml.MappingNode):
            return dict(
                self._child(key, *pair) for pair in self._pairs(node, key, len(key)).items()
            )
        if isinstance(node, yaml.SequenceNode):
            return [self._child(key, i, (item, item))[1] for i, item in enumerate(node.value)]
        return self._scalar(node, key)

    def _count(self, node: yaml.Node, depth: int) -> None:
        self.nodes += 1
        if self.nodes > MAX_NODES or depth > MAX_DEPTH:
            limit = f"{MAX_DEPTH} levels" if depth > MAX_DEPTH else f"{MAX_NODES:,} nodes"
            message = f"With its aliases expanded, the config is over the limit of {limit}."
            raise _refuse(self.file, node.start_mark.line + 1, message)

    def _child(self, key: Key, name: Any, nodes: tuple[yaml.Node, yaml.Node]) -> tuple[Any, Any]:
        label = f"{self.tree.origins[()].label}:{nodes[0].start_mark.line + 1}"
        self.tree.origins[(*key, name)] = Origin(label, self.file.parent)
        return name, self.read(nodes[1], (*key, name))

    def _pairs(
        self, node: yaml.Node, key: Key, depth: int
    ) -> dict[Any, tuple[yaml.Node, yaml.Node]]:
        inherited: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
        for name_node, value in node.value:
            line = name_node.start_mark.line + 1
            if name_node.tag == f"{_TAG}merge":
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    self._count(base, depth + 1)
                    if not isinstance(base, yaml.MappingNode):
                        raise _refuse(self.file, line, "<< takes a mapping, or a list of them.")
                    inherited = self._pairs(base, key, depth + 1) | inherited
                continue
            if not isinstance(name_node, yaml.ScalarNode):
                raise _refuse(self.file, line, "A key has to be plain text.")
            name = name_node.value
            name = int(name) if name_node.tag == f"{_TAG}int" and name.isdecimal() else name
            if name in own:
                first = own[name][0].start_mark.line + 1
                message = f"This key is a duplicate of the one on line {first}. Keep one of them."
                origin = Origin.in_file(self.file, line)
                self.tree.problems.append(Problem((*key, name), message, origin))
            own[name] = (name_node, value)
        return inherited | own

    def _scalar(self, node: yaml.Node, key: Key) -> Any:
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
