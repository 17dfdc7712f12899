"""Finds experiment files and config groups."""

import os
import shlex
from pathlib import Path

from regkit.registry.errors import UserError
from regkit.registry.names import suggest

SUFFIXES = (".yaml", ".yml")
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds conf/ and experiments/ inside the package, a checkout beside it.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


def yaml_file(path: Path) -> Path | None:
    """Return the file that `path` names, adding whichever YAML suffix exists."""
    files = [path] if path.suffix.lower() in SUFFIXES else [Path(f"{path}{s}") for s in SUFFIXES]
    return next((file for file in files if os.path.isfile(file)), None)


def yaml_names(folder: Path) -> list[str]:
    return sorted(file.stem for file in _yaml_files(folder))


def _yaml_files(folder: Path) -> list[Path]:
    # Path.is_dir would raise for a name that is too long, and any override's value comes here.
    return [f for f in folder.glob("*") if f.suffix in SUFFIXES] if os.path.isdir(folder) else []


def find_experiment(name: str | Path) -> Path:
    """Find an experiment by its path, or by its name in ./experiments or the shipped ones."""
    path = Path(os.path.expanduser(name))
    folders = [Path("experiments"), SHIPPED / "experiments"]
    if os.path.isfile(path):
        return path.resolve()
    if path.suffix.lower() in SUFFIXES and len(Path(name).parts) > 1:
        folders = []
    for candidate in [*(folder / path for folder in folders), path]:
        if file := yaml_file(candidate):
            return file.resolve()
    if os.path.isfile(path / "run.json"):
        folder = shlex.quote(f"./{path}" if str(path).startswith(("-", "=")) else str(path))
        raise UserError(f"{name} is a run folder. To continue it: regkit resume {folder}")
    nearby = map(str, _yaml_files(path.parent))
    choices = sorted({*nearby, *(each for folder in folders for each in yaml_names(folder))})
    raise UserError(f"There is no experiment '{name}'. {suggest(str(name), choices)}")


def group_folders(experiment: Path | None) -> list[Path]:
    beside = [experiment.parent] if experiment else []
    return [*beside, Path.cwd() / "conf", SHIPPED / "conf"]
