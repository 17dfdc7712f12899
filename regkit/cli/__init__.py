"""The command line: parsing and printing."""

import os
import sys


def main() -> None:
    if sys.getfilesystemencoding() == "ascii" and not sys.flags.utf8_mode:
        # Under a C locale, Python could not even name a file with an accent.
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"}
        )
    from regkit.cli.commands import app

    app(prog_name="regkit")
