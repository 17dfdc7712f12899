"""The command line: parsing and printing."""

import importlib
import os
import sys
from typing import Any

from regkit.runtime.signals import bounded_exit


def program() -> Any:
    # In the order of --help.
    files = "launching", "studies", "branching", "checking", "managing", "comparing"
    for commands in files:
        importlib.import_module(f"regkit.cli.{commands}")
    return importlib.import_module("regkit.cli.app").app


def main() -> None:
    if sys.getfilesystemencoding() == "ascii" and not sys.flags.utf8_mode:
        # Under a C locale, Python could not even name a file with an accent.
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"}
        )
    with bounded_exit():
        program()(prog_name="regkit")
