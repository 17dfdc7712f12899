"""Says where the keys of a config that was written for Lightning and Hydra go."""

import difflib
from collections.abc import Collection, Mapping

from regkit.config.problems import Key, Problem, dotted
from regkit.config.tree import NAME_KEYS, Tree, names_component

_RESULTS = "remove it; results go to the run's folder, which --out names"
_USUAL: dict[Key, dict[str, str]] = {
    (): {
        "callbacks": "hooks, such as hooks.early-stop. Checkpoints are trainer.checkpoint_every, "
        "keep_last and keep_best",
        "logger": "loggers, such as loggers.tensorboard or loggers.wandb",
        "paths": "vars.paths. In the defaults list, write paths@vars.paths",
        "datamodule": "data.train, data.val and data.test, each a dataset",
        "task_name": "name",
        "ckpt_path": "`regkit resume RUN` continues a run, and init=pretrained loads weights",
        "optimized_metric": "`regkit sweep --metric`",
        "hydra": "remove it; --out names the run's folder, and `regkit sweep` is --multirun, "
        "with --trials and --jobs",
    },
    ("trainer",): {
        "max_epochs": "trainer.epochs",
        "max_steps": "trainer.steps",
        "devices": "launcher.processes",
        "gpus": "launcher.processes",
        "num_nodes": "launcher.nodes, with launcher=slurm or launcher=elastic",
        "accelerator": "trainer.device",
        "gradient_clip_val": "trainer.clip_grad_norm",
        "accumulate_grad_batches": "trainer.micro_batch_size; trainer.batch_size is a whole update",
        "check_val_every_n_epoch": "trainer.eval_every, such as 2epochs",
        "val_check_interval": "trainer.eval_every",
        "log_every_n_steps": "trainer.log_every",
        "limit_val_batches": "trainer.eval_samples, which counts samples",
        "fast_dev_run": "trainer=debug",
        "default_root_dir": _RESULTS,
        "callbacks": "hooks",
        "logger": "loggers",
    },
    ("data",): {
        "batch_size": "trainer.batch_size, which counts the samples of all processes",
        "num_workers": "trainer.workers",
    },
}
_NO_CLASS: dict[Key, str] = {
    (): "remove it; the top level names no class",
    ("trainer",): "remove it; trainer holds regkit's own keys, and names no class",
    ("data",): "data.train, data.val or data.test, as data itself names no class. In the defaults "
    "list, write data@data.train",
}
_STANDS_FOR: dict[Key, Key] = {
    ("trainer", "max_epochs"): ("trainer", "steps"),
    ("trainer", "max_steps"): ("trainer", "steps"),
    ("data", "_target_"): ("data", "train"),
    ("datamodule",): ("data", "train"),
}


def explain_foreign_keys(tree: Tree, known: Mapping[Key, Collection[str]]) -> set[Key]:
    """Replace the problems about a section's foreign keys by one that says where each goes.

    `known` has regkit's own keys, for the top level, `trainer` and `data`. Return those of them
    that are missing only because they were given under another name.
    """
    unknown = {
        section: [name for name in node if name not in names and not _is_typo(name, names)]
        for section, names in known.items()
        if isinstance(node := tree.get(section), dict)
    }
    if not any(_places(tree, at, names).keys() & names for at, names in unknown.items()):
        _mention_vars(tree, unknown.get((), []))
        return set()
    foreign = {(*section, name) for section, names in unknown.items() for name in names}
    tree.problems[:] = [
        each for each in tree.problems if foreign.isdisjoint([each.key[:1], each.key[:2]])
    ]
    tree.problems += [_placed(tree, section, names) for section, names in unknown.items() if names]
    return {key for name, key in _STANDS_FOR.items() if name in foreign and not tree.get(key)}


def _is_typo(name: object, names: Collection[str]) -> bool:
    is_usual = any(name in usual for usual in _USUAL.values())
    return not is_usual and bool(difflib.get_close_matches(str(name), names, cutoff=0.85))


def _mention_vars(tree: Tree, names: list[str]) -> None:
    for problem in tree.problems:
        if len(problem.key) == 1 and problem.key[0] in names and "has no key" in problem.message:
            problem.message += "\nA value of your own belongs under vars."


def _places(tree: Tree, section: Key, names: list[str]) -> dict[str, str]:
    """Return where each foreign key of a section goes.

    With the job `lightning`, the Trainer and the datamodule take their keys as they are.
    """
    if not isinstance(tree.get(("job", "trainer")), dict):
        return _USUAL[section]
    if not section:
        return _USUAL[()] | {name: f"job.trainer.{name}" for name in ("callbacks", "logger")}
    node = ("job", "trainer" if section == ("trainer",) else "datamodule")
    return {n: dotted((*node, n)) for n in names} if tree.get(node) else _USUAL[section]


def _placed(tree: Tree, section: Key, names: list[str]) -> Problem:
    places = _places(tree, section, names) | dict.fromkeys(NAME_KEYS, _NO_CLASS[section])
    lines = [f"{dotted((*section, name))} -> {places[name]}." for name in names if name in places]
    if rest := ", ".join(str(name) for name in names if name not in places):
        is_datasets = section == ("data",) and names_component(tree.get(section))
        place = "the dataset's arguments, or under vars" if is_datasets else "under vars"
        lines.append(f"{rest} -> {place}, if anything reads {'them' if ',' in rest else 'it'}.")
    first = (*section, next((name for name in names if name in places), names[0]))
    heading = f"regkit has no such key{'s' * (len(names) > 1)}:"
    key = section if len(names) > 1 else first
    return Problem(key, "\n  ".join([heading, *lines]), tree.origin(first))
