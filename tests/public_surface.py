"""Prints what users' programs can rely on, a fact a line, so that an addition changes no line."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import typer

import regkit
from regkit.cli import program
from regkit.config.component import rules_of
from regkit.config.signatures import signature_of
from regkit.kinds.registries import KINDS
from regkit.kinds.schema import ExperimentKeys

MODULES = ("regkit", "regkit.dist", "regkit.debug", "regkit.weights")
MADE_BY_REGKIT = ("Loop", "Step", "JobStep", "Image", "LoadReport", "ConfigError", "RunError")


def _default(value):
    if value is inspect.Parameter.empty:
        return ""
    return "=" + re.sub(r"<.*>", "...", repr(value))


def _call(name, function):
    yield f"{name}()"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, each in enumerate(parameters):
        place = each.kind.name.lower() if each.kind > each.POSITIONAL_OR_KEYWORD else position
        yield f"{name}({place}: {each.name}{_default(each.default)})"


def _class(name, cls):
    yield name
    own = [base for base in cls.__mro__ if base.__module__.startswith("regkit")]
    if cls in KINDS:  # the registry's methods are listed once, under RegistryMixin
        own = [cls]
    elif issubclass(cls, Exception):
        yield from (f"{name} extends {base.__name__}" for base in cls.__mro__[1:-2])
    if cls.__name__ not in MADE_BY_REGKIT and any("__init__" in vars(base) for base in own):
        yield from _call(name, cls)
    members = {member for base in own for member in (*vars(base), *inspect.get_annotations(base))}
    for base in own:
        members |= set(
            re.findall(r"self\.(\w+)(?=(?:, self\.\w+)*(?:: [^=]+)? = )", inspect.getsource(base))
        )
    for member in sorted(each for each in members if not each.startswith("_")):
        value = getattr(cls, member, None)
        yield from (
            _call(f"{name}.{member}", value) if inspect.isroutine(value) else [f"{name}.{member}"]
        )


def python():
    for module in map(importlib.import_module, MODULES):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            if inspect.isclass(value):
                yield from _class(name, value)
            else:
                yield from _call(name, value) if callable(value) else [name]


def commands():
    main = typer.main.get_command(program())
    for name, command in {"": main, **main.commands}.items():
        label = f"$ regkit {name}".strip()
        yield label
        for position, each in enumerate(command.params):
            if each.param_type_name == "argument":
                shape = "many" if each.nargs == -1 else "one"
                yield f"{label} (argument {position}: {shape}{', required' * each.required})"
            else:
                value = "" if each.is_flag else f" VALUE{_default(each.default)}"
                yield from (f"{label} {flag}{value}" for flag in (*each.opts, *each.secondary_opts))


def config_keys(schema=ExperimentKeys, prefix="key "):
    for name, argument in signature_of(schema).arguments.items():
        if dataclasses.is_dataclass(argument.annotation):
            yield from config_keys(argument.annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}{_default(argument.default)}"


def built_in_parts():
    for kind in KINDS:
        rules = rules_of(kind)
        yield from (f"{kind.__name__}, any: {key}" for key in rules.extras)
        yield from (
            f"{kind.__name__}, supplied: {key}" for key in (*rules.supplied, *rules.offered)
        )
        yield from (f"{kind.__name__} {alias}" for alias in kind.registered_aliases())
        for name in kind.registered_names():
            factory = kind.get_value_from_registry(name)
            yield f"{kind.__name__} {name}"
            if factory.__module__.startswith("regkit."):  # torch's arguments are torch's to keep
                for each in list(signature_of(factory).arguments.values())[rules.takes_first :]:
                    if each.name not in (*rules.supplied, *rules.offered):
                        yield f"{kind.__name__} {name}: {each.name}{_default(each.default)}"


def shipped():
    root = Path(regkit.__file__).parents[1]
    for file in (*root.glob("experiments/*.yaml"), *root.glob("conf/*/*.yaml")):
        yield f"shipped {file.relative_to(root)}"


if __name__ == "__main__":
    lines = {*python(), *commands(), *config_keys(), *built_in_parts(), *shipped()}
    print("\n".join(sorted(lines)))
