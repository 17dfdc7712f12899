"""Makes a JSON Schema of experiments for editors, from the signatures that the check reads.

A file may take keys from its defaults list or an override, so no key is required.
"""

import inspect
import json
import re
import typing
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import pydantic

from regkit.config import annotations, scalars
from regkit.config.check import Checker, Section, Verbatim
from regkit.config.component import Component, kind_of, nested, rules_of
from regkit.config.project import PROJECT
from regkit.config.signatures import REQUIRED, Argument, signature_of
from regkit.config.tree import LISTS_BY_NAME, NAME_KEYS, NAMED_MAPPINGS, Tree
from regkit.kinds.declarations import declared_in
from regkit.kinds.schema import ExperimentConfig
from regkit.registry.errors import PluginError
from regkit.registry.mixin import find_entry
from regkit.registry.names import is_reference, lookup_key

Schema = dict[str, Any]
DRAFT = "http://json-schema.org/draft-07/schema#"
_LATER = {"$ref": "#/definitions/later"}
_NAMES_A_PART = {"type": "object", "anyOf": [{"required": [name]} for name in NAME_KEYS]}
_HYDRA_KEYS = dict.fromkeys(("_target_", "_partial_", "_convert_", "_recursive_", "_args_"), True)
# Editors read YAML 1.2, in which these are text.
_AS_TEXT = {
    "integer": r"^[+-]?\d[\d_]*$",
    "number": r"^[+-]?[\d_.]+([eE][+-]?\d+)?$|^[+-]?(inf|nan)$",
    "boolean": "^([Yy]es|[Nn]o|[Oo]n|[Oo]ff|[Tt]rue|[Ff]alse)$",
}


def _hidden(schema: Schema) -> Schema:
    """Return a form that is valid, and that an editor does not offer."""
    return schema | {"doNotSuggest": True}


def _any_spelling(names: list[str]) -> str:
    """Return a pattern for names as the registry compares them. JSON Schema has no flags."""

    def letter(each: str) -> str:
        return f"[{each}{each.upper()}]" if each.isalpha() else f"[{each}]".replace("[^", r"[\^")

    return "^(" + "|".join("[-_ ]*".join(map(letter, lookup_key(n))) for n in names) + ")$"


def _doc(factory: Any) -> str:
    return inspect.cleandoc(factory.__doc__ or "")[:2000]


class _Maker:
    def __init__(self, by_path: list[tuple[str, str, Component]]) -> None:
        # `by_path` has the parts that an experiment names by file or module, with those names.
        self._by_path = by_path
        interpolation = {"type": "string", "pattern": r"\$\{|^\?\?\?$"}
        from_data = {"_from_": {"type": "string", "description": "Such as data.train.num_classes."}}
        read = {"type": "object", "properties": from_data, "required": ["_from_"]}
        self.definitions: Schema = {"later": _hidden({"anyOf": [interpolation, read]})}

    def _defined(self, name: str, make: Callable[[], Schema]) -> Schema:
        if name not in self.definitions:
            self.definitions[name] = {}  # a part may hold one of its own kind
            self.definitions[name] = make()
        return {"$ref": f"#/definitions/{name}"}

    def value(self, annotation: Any, key: tuple[str, ...] = ()) -> Schema:
        return {"anyOf": [*self._forms(annotation, key), _LATER]}

    def _forms(self, annotation: Any, key: tuple[str, ...]) -> list[Schema]:
        target, inside = annotations.bare(annotation), typing.get_args(annotations.bare(annotation))
        if annotations.is_union(target):
            return [form for member in inside for form in self._forms(member, key)]
        if kind := kind_of(target):
            return [self._defined(_label(kind), lambda: self._kind(kind))]
        if key in NAMED_MAPPINGS:
            return [self._by_name(kind_of(inside[1])), _hidden({"type": ["array", "string"]})]
        if target is Verbatim:
            return [{"type": "object"}]
        if annotations.container(target) in annotations.SEQUENCES:
            is_uniform = len(inside) == 1 or inside[1:] == (...,)
            listed = {"type": "array", "items": self.value(inside[0]) if is_uniform else {}}
            return [listed, *[{"type": "object"}] * (key in LISTS_BY_NAME)]
        if annotations.container(target) in annotations.MAPPINGS:
            entries = self.value(inside[1]) if inside else {}
            return [{"type": "object", "additionalProperties": entries}]
        if annotations.is_record(target):
            record = self._defined(_label(target), lambda: self.arguments(target, None, key))
            return [record, *[_hidden(_NAMES_A_PART)] * (not issubclass(target, Section))]
        return self._scalar(annotation)

    def _scalar(self, annotation: Any) -> list[Schema]:
        target = annotations.bare(annotation)
        if target is timedelta or target is scalars.Location:
            return [{"type": "string"}]
        if annotations.is_path_type(target):
            return [{"type": ["string", "integer"]}]
        with suppress(pydantic.PydanticUserError):
            made = pydantic.TypeAdapter(annotation).json_schema()
            if "$defs" not in made and made.get("type") not in ("object", "array"):
                text = _AS_TEXT.get(str(made.get("type"))) if "enum" not in made else None
                others = [_hidden({"type": "string", "pattern": text})] if text else []
                others += [_hidden({"enum": [0, 1]})] * (target is bool)
                if isinstance(target, type) and "enum" in made:  # an Enum, also by its names
                    made = {"enum": [*dict.fromkeys([*made["enum"], *target.__members__])]}  # type: ignore[attr-defined]
                return [made, *others]
        return [{}]

    def arguments(self, factory: Any, kind: type | None, key: tuple[str, ...] = ()) -> Schema:
        """Return the schema of a mapping of a constructor's arguments."""
        rules, signature = rules_of(kind), signature_of(factory)
        given = {n: a for n, a in signature.arguments.items() if n not in rules.supplied}
        if rules.takes_first and given:
            del given["optimizer" if "optimizer" in given else next(iter(given))]
        is_section = isinstance(factory, type) and issubclass(factory, Section)
        docs = {n: each.doc for n, each in declared_in(factory).items()} if is_section else {}
        properties: Schema = {name: self.value(each) for name, each in rules.extras.items()}
        for name, each in given.items():
            properties[name] = self._argument(each, docs.get(name), (*key, name) * is_section)
        meta = {} if is_section else {name: _hidden({}) for name in ("_name_", *_HYDRA_KEYS)}
        others = signature.others is not None and self.value(signature.others)
        return {"type": "object", "properties": meta | properties, "additionalProperties": others}

    def _argument(self, argument: Argument, doc: str | None, key: tuple[str, ...]) -> Schema:
        schema = self.value(argument.annotation, key)
        shown = annotations.show_annotation(argument.annotation)
        schema["description"] = " ".join(doc.split()) if doc else shown
        with suppress(scalars.NotPlainError, ValueError):
            if argument.default is not REQUIRED:
                json.dumps(default := scalars.to_plain(argument.default), allow_nan=False)
                schema["default"] = default
                schema["anyOf"].append(_hidden({"const": default}))  # whatever its annotation says
        return schema

    def _parts(self, kind: Any) -> dict[str, Any]:
        """Return the registered constructors, with None for one that cannot be imported here."""
        found = dict.fromkeys(sorted(kind.registered_names()))
        for name in found:
            with suppress(PluginError):
                found[name] = kind.get_value_from_registry(name)
        return found

    def _part(self, kind: Any, name: str, factory: Any) -> Schema:
        label = f"{_label(kind)}.{re.sub(r'[^A-Za-z0-9_.-]', '_', name)}"
        return self._defined(label, lambda: self.arguments(factory, kind) if factory else {})

    def _kind(self, kind: Any) -> Schema:
        parts = self._parts(kind)
        spellings = {name: [name, *find_entry(kind, name).aliases] for name in parts}
        pattern = _any_spelling([each for names in spellings.values() for each in names])
        unknown = f"There is no such {kind.__name__}. Is it newer than this schema?"
        other = {"type": "string", "pattern": rf"{pattern}|:|\$\{{", "patternErrorMessage": unknown}
        docs = [_doc(each) if each else "" for each in parts.values()]
        names = [{"enum": list(parts), "enumDescriptions": docs}] * bool(parts)
        names.append(_hidden(other))
        cases = [
            ("_name_", {"pattern": _any_spelling(spellings[name])}, self._part(kind, name, each))
            for name, each in parts.items()
        ]
        cases += [
            (field, {"const": name}, self._part(kind, name, part.factory))
            for field, name, part in self._by_path
            if part.kind is kind
        ]
        by_name = [
            {"if": {"properties": {field: test}, "required": [field]}, "then": arguments}
            for field, test, arguments in cases
        ]
        node = {"type": "object", "properties": {"_name_": {"anyOf": names}}}
        return {"anyOf": [*names, node | ({"allOf": by_name} if by_name else {})]}

    def _by_name(self, kind: Any) -> Schema:
        """Return the schema of `hooks` or `loggers`, in which a key stands for its `_name_`."""
        named, switch = self._forms(kind, ())[0], {"type": ["boolean", "null"]}
        entries = {}
        for name, factory in self._parts(kind).items():
            own = {"if": _NAMES_A_PART, "then": named, "else": self._part(kind, name, factory)}
            forms = [switch, {"type": "object"} | own, _hidden({"type": "string"})]
            entries[name] = {"anyOf": forms, "description": _doc(factory) if factory else ""}
        other = {"anyOf": [switch, named, _LATER]}
        return {"type": "object", "properties": entries, "additionalProperties": other}


def _label(cls: type) -> str:
    is_own = cls.__module__.startswith("regkit.") and "regkit.registry" not in cls.__module__
    return cls.__name__ if is_own else re.sub(r"\W", "_", f"{cls.__module__}.{cls.__qualname__}")


def _named_by_path(tree: Tree) -> list[tuple[str, str, Component]]:
    """Return the parts that are named by file or module. The experiment may have mistakes."""
    found = []
    for part in nested(Checker(tree).check(ExperimentConfig).value):
        if isinstance(part, Component) and part.kind and is_reference(part.name or ""):
            node = tree.get(part.key)
            written = node if isinstance(node, dict) else {"_name_": node}
            found += [(field, written[field], part) for field in NAME_KEYS if field in written]
    return found


def of_experiments(tree: Tree | None) -> Schema:
    """Return the schema of experiments, with the parts of `tree`, whose plugins must be loaded."""
    maker = _Maker(_named_by_path(tree) if tree else [])
    top = maker.arguments(ExperimentConfig, None)
    for name in ("hooks", "loggers", "scheduler", "launcher"):
        top["properties"][name]["anyOf"].append(_hidden({"type": "null"}))
    top["properties"] |= {"defaults": {"type": "array"}, "hydra": {}, PROJECT: {}}
    top |= {"patternProperties": {"^_.*_$|^optimized_metric$": {}}}
    return {"$schema": DRAFT, "title": "regkit experiment", **top, "definitions": maker.definitions}


def of_studies() -> Schema:
    from regkit.studies.spec import StudySpec

    made = StudySpec.model_json_schema(ref_template="#/definitions/{model}")
    definitions = made.pop("$defs")
    return {"$schema": DRAFT, **made, "title": "regkit study", "definitions": definitions}
