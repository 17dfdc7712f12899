"""The errors that stand for a user's mistake, and how a user's exception is shown."""

import errno
import importlib.util
import os
import re
import shlex
import traceback
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_PARTS = (_PACKAGE / "components", _PACKAGE / "shipped")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class UserError(Exception):
    """A mistake whose message names the cause and the fix. It is shown without a traceback."""

    def __str__(self) -> str:
        # KeyError, which subclasses mix in, would show the message's repr.
        return str(self.args[0]) if self.args else ""


class DivergedError(UserError):
    """Ends a run as diverged, which in a sweep or a study is a result. All ranks must raise it."""


class UnknownNameError(UserError, KeyError):
    pass


class NameClashError(UserError, KeyError):
    pass


class NotASubclassError(UserError, ValueError):
    pass


class MissingExtraError(UserError, ValueError):
    pass


class PluginError(UserError, ImportError):
    pass


def require(
    *modules: str, purpose: str, package: str | None = None, extra: str | None = None
) -> None:
    """Refuse with the install command, and without importing anything, if a module is missing.

    `package` is what pip installs, if that has another name. `extra` names one of regkit's extras.
    """
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if not missing:
        return
    needs = f"{purpose} needs {' and '.join(missing)}"
    if extra is None:
        raise MissingExtraError(
            f"{needs}: pip install {shlex.join([package] if package else missing)}"
        )
    source = f"'<the path or git URL of regkit>[{extra}]'"
    if (_PACKAGE.parent / "pyproject.toml").is_file():
        source = f"-e {shlex.quote(f'{_PACKAGE.parent}[{extra}]')}"
    raise MissingExtraError(f"{needs}, from the extra '{extra}': pip install {source}")


def without_escape_codes(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)


def describe(error: UserError) -> str:
    """Return the message with the notes that callers added to it, such as a sample's index."""
    return without_escape_codes("\n".join([str(error), *getattr(error, "__notes__", ())]))


OUT_OF_FILES = (
    "The process has too many open files. Close the files that a part opens, and clone() any "
    "tensor of a batch that is kept beyond its step; or raise the limit with ulimit -n."
)


def is_out_of_files(error: BaseException) -> bool:
    is_limit = isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)
    return is_limit or any(text in str(error) for text in ("of ancdata", "Too many open files"))


def is_library_file(file: str) -> bool:
    """Return whether a file is regkit's, Python's or an installed package's, and not the user's."""
    path = Path(file)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_pythons = file.startswith("<frozen ") or path.is_relative_to(Path(traceback.__file__).parent)
    return is_installed or is_pythons or path.is_relative_to(_PACKAGE)


def _is_framework_file(file: str) -> bool:
    path = Path(file)
    if path.is_relative_to(_PACKAGE):
        return not any(path.is_relative_to(folder) for folder in _PARTS)
    return file.startswith("<frozen ") or path.parent.name == "importlib"


def add_plain_dict_hint(error: BaseException, key: str | None = None) -> None:
    """Add the fix as a note if code failed because it expected a `DictConfig` and got a dict."""
    read = error.obj if isinstance(error, AttributeError) else None
    is_its_key = type(read) is dict and getattr(error, "name", None) in read
    is_refused = isinstance(error, ValueError) and "not an OmegaConf config" in str(error)
    if (is_its_key or is_refused) and "_convert_" not in str(getattr(error, "__notes__", "")):
        fix = f"Set {key}._convert_=none" if key else "Add `_convert_: none` to that component"
        error.add_note(
            f"A mapping from the config arrives as a plain dict. {fix}, and it arrives as Hydra's "
            "DictConfig, whose keys are attributes too."
        )


def user_traceback(error: BaseException) -> str:
    """Format the traceback without regkit's own frames, unless regkit itself is at fault."""
    if from_worker := getattr(error, "worker_traceback", None):
        return str(from_worker)
    add_plain_dict_hint(error)
    if "mixed torch.Tensor and DTensor" in str(error) and not getattr(error, "__notes__", None):
        error.add_note(
            "FSDP shards the model and a task's frozen modules. Work on their weights inside "
            "regkit.weights.gathered(module). trainer.fsdp.shard_held=false keeps the latter whole."
        )
    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if not _is_framework_file(frame.filename)]
    while frames and Path(frames[0].filename).name == "contextlib.py":
        frames.pop(0)
    if frames or isinstance(error, SyntaxError):
        report.stack = traceback.StackSummary.from_list(frames)
    return "".join(report.format()).rstrip()


def limit_from(variable: str, usual: int) -> int:
    text = os.environ.get(variable, "").strip() or str(usual)
    if not (text.isdecimal() and len(text) < 20):
        raise UserError(f"{variable} is {text!r}. Set it to a whole number, such as {usual * 2}.")
    return int(text)
