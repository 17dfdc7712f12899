"""Where experiments and config groups are looked for."""

from pathlib import Path

from regkit.registry.errors import UserError
from regkit.registry.names import suggest

SUFFIXES = (".yaml", ".yml")
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds conf/ and experiments/ inside the package, a checkout beside it.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


def yaml_file(path: Path) -> Path | None:
    """`path` with whichever YAML suffix exists."""
    files = [path] if path.suffix.lower() in SUFFIXES else [Path(f"{path}{s}") for s in SUFFIXES]
    return next((file for file in files if file.is_file()), None)


def yaml_names(folder: Path) -> list[str]:
    return sorted(file.stem for file in folder.glob("*") if file.suffix in SUFFIXES)


def find_experiment(name: str | Path) -> Path:
    """A YAML path, or the name of a file in ./experiments, or of a shipped experiment."""
    path = Path(name).expanduser()
    folders = [Path("experiments"), SHIPPED / "experiments"]
    if path.is_file():
        return path.resolve()
    if path.suffix.lower() in SUFFIXES and len(Path(name).parts) > 1:
        folders = []
    for candidate in [*(folder / path for folder in folders), path]:
        if file := yaml_file(candidate):
            return file.resolve()
    if (path / "run.json").is_file():
        raise UserError(f"{name} is a run folder. To continue it: regkit resume {name}")
    nearby = [str(path.parent / f.name) for f in path.parent.glob("*") if f.suffix in SUFFIXES]
    choices = sorted({*nearby, *(each for folder in folders for each in yaml_names(folder))})
    raise UserError(f"There is no experiment '{name}'. {suggest(str(name), choices)}")


def group_folders(experiment: Path | None) -> list[Path]:
    beside = [experiment.parent] if experiment else []
    return [*beside, Path.cwd() / "conf", SHIPPED / "conf"]
