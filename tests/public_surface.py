"""Prints what users' programs can rely on, a fact a line, so that an addition changes no line."""

import dataclasses
import importlib
import inspect
import re
import typing
from pathlib import Path

import typer
import yaml

import regkit
from regkit.cli import program
from regkit.config.component import rules_of
from regkit.config.signatures import signature_of
from regkit.kinds.contracts import KINDS, Strategies
from regkit.kinds.declarations import members_of
from regkit.kinds.schema import ExperimentConfig

MODULES = ("regkit", "regkit.dist", "regkit.debug", "regkit.weights")
OWN_VARIABLES = {"REGKIT_ATTEMPT", "REGKIT_CORES", "REGKIT_SUPERVISED", "REGKIT_WARNING_SECONDS"}
FOR_REGKIT_ITSELF = {
    "Loop": {"current_step", "record_progress", "run"},
    "JobStep": {"finish", "peek_batches", "probed", "warn_if_skip_was_late"},
}
DUNDERS = ("__iter__", "__enter__", "__exit__", "__call__")
MADE_BY_REGKIT = (
    "Data",
    "Loop",
    "Step",
    "JobStep",
    "Image",
    "LoadReport",
    "ConfigError",
    "RunError",
)


def _default(value):
    if value is inspect.Parameter.empty:
        return ""
    return "=" + re.sub(r"<.*>", "...", repr(value))


def _call(name, function):
    yield f"{name}()"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, each in enumerate(parameters):
        place = each.kind.name.lower() if each.kind > each.POSITIONAL_OR_KEYWORD else position
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"{name}(by name: {each.name})"
        yield f"{name}({place}: {each.name}{_default(each.default)})"


def _class(name, cls):
    yield name
    own = [base for base in cls.__mro__ if base.__module__.startswith("regkit")]
    if cls in KINDS:  # the registry's methods are listed once, under RegistryMixin
        own = [cls]
        yield f"{name} extends {cls.__mro__[2].__name__}"
    elif issubclass(cls, Exception):
        yield from (f"{name} extends {base.__name__}" for base in cls.__mro__[1:-2])
    if cls.__name__ not in MADE_BY_REGKIT and any("__init__" in vars(base) for base in own):
        yield from _call(name, cls)
    members = {member for base in own for member in (*vars(base), *inspect.get_annotations(base))}
    for base in own:
        members |= set(
            re.findall(r"self\.(\w+)(?=(?:, self\.\w+)*(?:: [^=]+)? = )", inspect.getsource(base))
        )
    members -= FOR_REGKIT_ITSELF.get(cls.__name__, set())
    for member in sorted(each for each in members if not each.startswith("_") or each in DUNDERS):
        value = getattr(cls, member, None)
        yield from (
            _call(f"{name}.{member}", value) if inspect.isroutine(value) else [f"{name}.{member}"]
        )


def python():
    yield from (f"regkit.progress().{f.name}" for f in dataclasses.fields(regkit.progress()))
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


def _choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [choice for each in typing.get_args(annotation) for choice in _choices(each)]


def _key(name, argument):
    yield f"{name}{_default(argument.default)}"
    yield from (f"{name} takes {choice!r}" for choice in _choices(argument.annotation))


def config_keys(schema=ExperimentConfig, prefix="key "):
    for name, argument in signature_of(schema).arguments.items():
        if dataclasses.is_dataclass(argument.annotation):
            yield from config_keys(argument.annotation, f"{prefix}{name}.")
        else:
            yield from _key(f"{prefix}{name}", argument)


def built_in_parts():
    yield from (f"key trainer.strategy takes {name!r}" for name in Strategies.registered_names())
    for kind in KINDS:
        rules = rules_of(kind)
        yield from (f"{kind.__name__}, method: {name}" for name in rules.methods)
        yield from (f"{kind.__name__}, declares: {name}" for name in members_of(kind))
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
                        yield from _key(f"{kind.__name__} {name}: {each.name}", each)


def shipped():
    root = Path(regkit.__file__).parents[1]
    for file in (*root.glob("experiments/*.yaml"), *root.glob("conf/*/*.yaml")):
        yield f"shipped {file.relative_to(root)}"
        for name in yaml.safe_load(file.read_text()).get("vars", ()):
            yield f"shipped {file.relative_to(root)}: vars.{name}"
    for key, value in yaml.safe_load((root / "conf/defaults.yaml").read_text()).items():
        yield f"shipped default {key}: {value}"


def read_from_outside():
    """Names that regkit looks for. Behaviour tests hold what each does."""
    source = "".join(file.read_text() for file in Path(regkit.__file__).parent.rglob("*.py"))
    yield from (f"variable {n}" for n in set(re.findall(r'"(REGKIT_\w+)"', source)) - OWN_VARIABLES)
    yield from (
        f"attribute {name}" for k in KINDS for name in members_of(k) if f'"{name}"' in source
    )


if __name__ == "__main__":
    lines = {
        *python(),
        *commands(),
        *config_keys(),
        *built_in_parts(),
        *shipped(),
        *read_from_outside(),
    }
    print("\n".join(sorted(lines)))
