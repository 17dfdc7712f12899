"""Moves the keys of a Hydra project to where regkit reads them, as `hydra_project` says.

The project is composed as its own app would compose it. Its interpolations and the overrides keep
the project's spelling, so both are translated here.
"""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override

from regkit.config.environment import variables_in
from regkit.config.groups import COMPONENT_GROUPS
from regkit.config.locations import yaml_file
from regkit.config.overrides import key_of, origin_of
from regkit.config.problems import ConfigError, Key, Problem, dotted
from regkit.config.tree import LISTS_BY_NAME, Tree, names_component, split_key, walk
from regkit.registry.names import suggest
from regkit.registry.sources import project_folders

PROJECT = "hydra_project"
MULTIRUN = ("hydra", "mode")
_USUAL_PLACES = {
    "task_name": "name",
    "seed": "seed",
    "model": "model",
    "data": "job.datamodule",
    "datamodule": "job.datamodule",
    "trainer": "job.trainer",
    "callbacks": "job.trainer.callbacks",
    "logger": "job.trainer.logger",
    "test": "job.test",
}
_ONLY_VALUE = {
    "train": (True, "To score a run without training, use job=evaluate job.source=RUN."),
    "ckpt_path": (None, "`regkit resume RUN` continues a run, and init=pretrained loads weights."),
}
_KNOWN = ("hydra", "optimized_metric", *_ONLY_VALUE)
_WHEN_NULL: dict[Key, Any] = {("seed",): 0, ("job", "trainer", "logger"): {}}
_KEYS_SHARED_WITH_REGKIT = {"trainer", "data", "debug", *COMPONENT_GROUPS}
_ROOT_VARIABLE = re.compile(r"\$\{oc\.env:\s*PROJECT_ROOT\s*(,[^${}]*)?\}")
# An unescaped `${`, any resolver that takes a key, the dots of a relative key, and its first part.
_REFERENCE = re.compile(
    r"""((?<!\\)(?:\\\\)*\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+):\s*['"]?)?)"""
    r"""(\.*)(\w[\w\-]*)(?=[\w\-.\[\]]*(?:\s*[},'"]|\$\{))"""
)


def project_file(primary: Tree) -> Path | None:
    """Check the node `hydra_project`, and return the project's own config if there is one."""
    if PROJECT not in primary.data:
        return None
    node, origin = primary.data[PROJECT], primary.origin((PROJECT,))
    kinds = {"config": str, "keys": dict, "vars": list}
    if not (
        isinstance(node, dict)
        and node.keys() >= {"config", "keys"}
        and all(isinstance(value, kinds.get(name, ())) for name, value in node.items())
        and all(isinstance(each, str) and split_key(each) for each in node["keys"].values())
    ):
        message = "It has the form {config: train.yaml, keys: {THEIRS: REGKITS}, vars: [THEIRS]}."
    elif file := yaml_file(origin.folder / node["config"]):
        return file.resolve()
    else:
        message = f"There is no file {origin.folder / node['config']}."
    raise ConfigError([Problem((PROJECT,), message, origin)])


def project_root(folder: Path) -> str:
    """Return the PROJECT_ROOT that rootutils would set for the project's script."""
    root = [folder, *project_folders(folder)][-1]
    is_marked = (root / ".project-root").exists()
    return str(root) if is_marked else os.environ.get("PROJECT_ROOT", str(root))


def place_project(tree: Tree, project: Tree, root: str) -> dict[str, str]:
    """Move the project's keys into `tree`, whose own values win. Return the place of each."""
    node = tree.data.pop(PROJECT)
    places = {str(name): f"vars.{name}" for name in project.data if name != "hydra"}
    places |= node["keys"]
    read = _translate_values(project, places, root)
    for name in project.data.keys() - {*node["keys"], *node.get("vars", ()), *read, *_KNOWN}:
        project.report(
            (name,),
            "regkit does not run the project's script, so nothing would read this. Give it a "
            f"place in {PROJECT}.keys or, if the result does not depend on it, list it in "
            f"{PROJECT}.vars.",
        )
    if str(project.get(MULTIRUN)).upper() == "MULTIRUN":
        project.report(MULTIRUN, "This asks for many runs. Start it with `regkit sweep`.")
    tree.problems += project.problems
    own = tree.branch(())
    for name in sorted(project.data.keys() & places, key=lambda each: len(places[each])):
        key, part = split_key(places[name]), project.branch((name,))
        if tree.make_parents(key, part.origin(())) is None:
            tree.report((PROJECT, "keys", name), f"{dotted(key[:-1])} cannot hold it.")
            continue
        tree.put(key, _as_instantiated(part, key))
        if own.get(key) is not None:
            tree.merge(key, own.branch(key))
    return places


def _translate_values(project: Tree, places: Mapping[str, str], root: str) -> set[str]:
    """Rewrite the interpolations in place, and return the top-level keys that they read."""
    read = set[str]()
    for key, text in walk(project.data):
        if isinstance(text, str):
            read |= {found[3] for found in _REFERENCE.finditer(text) if _from_top(found, key)}
            text = _ROOT_VARIABLE.sub(lambda _: root, text)
            project.get(key[:-1])[key[-1]] = _translated(text, key, places)
        if key[-1:] != ("_target_",):  # a Hydra app's paths start at its working directory
            project.origins[key] = replace(project.origin(key), folder=Path.cwd())
    return read


def _from_top(reference: re.Match[str], key: Key) -> bool:
    return len(reference[2]) in (0, len(key))


def _translated(value: Any, key: Key, places: Mapping[str, str]) -> Any:
    def moved(found: re.Match[str]) -> str:
        place = places.get(found[3], f"vars.{found[3]}")
        return found[1] + place if _from_top(found, key) else found[0]

    if isinstance(value, dict):
        return {name: _translated(each, (*key, name), places) for name, each in value.items()}
    if isinstance(value, list):
        return [_translated(each, (*key, i), places) for i, each in enumerate(value)]
    return _REFERENCE.sub(moved, value) if isinstance(value, str) else value


def _as_instantiated(part: Tree, key: Key) -> Tree:
    nodes = [] if key[0] == "vars" or key == ("job", "trainer") else [part.data]
    if key in LISTS_BY_NAME and isinstance(part.data, dict) and not names_component(part.data):
        # An experiment's file may hold settings for a logger that is not picked.
        entries = part.data.items()
        part.data = {n: e for n, e in entries if not isinstance(e, dict) or names_component(e)}
        nodes = list(part.data.values())
    for node in filter(names_component, nodes):
        node.setdefault("_convert_", "none")  # Hydra's default
    return part


def translate_override(tree: Tree, override: Override) -> Override:
    """Return the override in regkit's spelling. One that only regkit has a key for stays."""
    places, key = tree.hydra.places if tree.hydra else {}, key_of(override)
    if not key or key[0] not in places:
        return override
    moved = (*split_key(places[str(key[0])]), *key[1:])
    is_added = override.is_add() or override.is_force_add()
    if not is_added and len(key) > 1:
        top, parent = tree.get(moved[: len(moved) - len(key) + 1]), tree.get(moved[:-1])
        if key[0] in _KEYS_SHARED_WITH_REGKIT and isinstance(top, dict) and key[1] not in top:
            return override
        if moved[0] == "vars" and isinstance(parent, dict) and key[-1] not in parent:
            hint = suggest(str(key[-1]), map(str, parent))
            message = f"The project has no such key. {hint} To add it, start with +."
            tree.problems.append(Problem(key, message, origin_of(override)))
    value = _translated(override.value(), key, places)
    return replace(override, key_or_group=dotted(moved), package=None, _value=value)


def finalise_project(tree: Tree) -> None:
    """Fill in null values and report keys that only the script could honour, after overrides."""
    places = tree.hydra.places if tree.hydra else {}
    for key in map(split_key, places.values()):
        if key in _WHEN_NULL and tree.get(key) is None and tree.make_parents(key, tree.origin(key)):
            tree.put(key, Tree.of(_WHEN_NULL[key], tree.origin(key)))
    for name, (only, fix) in _ONLY_VALUE.items():
        key = ("vars", name)
        if places.get(name) == dotted(key) and (tree.get(key) or None) != only:
            message = f"Only the project's script reads this, and regkit does not run it. {fix}"
            tree.problems.append(Problem((name,), message, tree.origin(key)))


def refuse_unloaded_variables(tree: Tree, file: Path) -> None:
    """Report the unset variables that the config reads and the project's .env file defines.

    The project's script would have loaded that file. Without it, a default would silently apply.
    """
    lines = file.read_text("utf-8-sig", "replace") if file.is_file() else ""
    unset = set(re.findall(r"(?m)^\s*(?:export\s+)?(\w+)\s*=", lines)) - os.environ.keys()
    for key, text in walk(tree.data):
        for name in unset.intersection(variables_in(text)):
            tree.report(key, f"regkit does not load {file}. In your shell, export {name}.")


def refuse_lightning_app(tree: Tree, file: Path, groups: Collection[str]) -> None:
    """Refuse the config of a project's own script, and print the file that runs it."""
    target = str(tree.get(("trainer", "_target_"))).lower()
    has_module = any(tree.get((name, "_target_")) for name in ("data", "datamodule"))
    is_app = "lightning" in target or (has_module and tree.get(("trainer", "max_epochs")))
    if not is_app or not has_module or "job" in tree.data:
        return
    keys = {name: at for name, at in _USUAL_PLACES.items() if name in {*tree.data, *groups}}
    if "datamodule" in keys:
        keys.pop("data", None)
    rest = [str(name) for name in tree.data if name not in (*keys, *_KNOWN)]
    new = Path(tree.origin(()).label).with_name("regkit.yaml")
    lines = [
        f"This is the config of a script for Lightning. Leave it as it is, and add {new}:\n",
        f"{PROJECT}:\n  config: {file.name}\n  keys:",
        *(f"    {name}: {place}" for name, place in keys.items()),
        f"  vars: [{', '.join(rest)}]",
        "job: {_name_: lightning, seed_workers: true}",
        "trainer: {test_on: best}  # or final, if your script tests the last weights\n",
        f"Then start it with your usual overrides: regkit run {new}",
        "regkit does not run the script, so only interpolations read the keys under vars. "
        "Check that your script does nothing with them that changes the result.",
    ]
    raise ConfigError([Problem((), "\n".join(lines), tree.origin(()))])
