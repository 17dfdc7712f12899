"""The syntax of an sbatch script."""

import math
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path

from regkit.config.secrets import redact
from regkit.registry.errors import UserError

Value = str | int | bool | None


def duration(time: timedelta) -> str:
    minutes, seconds = divmod(math.ceil(time.total_seconds()), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{f'{days}-' if days else ''}{hours:02}:{minutes:02}:{seconds:02}"


def ranges(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 5] is 0-2,5."""
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def file_pattern(folder: Path) -> str:
    """A folder's name where SLURM would replace %j and the like."""
    if re.search(r"[\\\n\r]", str(folder)):
        raise UserError(
            f"SLURM cannot write a log below {str(folder)!r}, which has a backslash or a line "
            "break in its name. Choose another --out."
        )
    return str(folder).replace("%", "%%")


def check_value(name: str, value: Value) -> None:
    if re.search(r"[\n\r\0]", str(value)):
        raise ValueError(f"{name} has a line break, which an #SBATCH line cannot hold.")
    if redact(str(value)) != str(value):
        raise ValueError(f"{name} holds a secret, and the script is kept in the run folder.")


def directives(options: Mapping[str, Value]) -> list[str]:
    """True is a flag; None and False are left out."""
    return [
        f"#SBATCH --{name}" + ("" if value is True else f"={_quoted(str(value))}")
        for name, value in options.items()
        if value is not None and value is not False
    ]


def _quoted(text: str) -> str:
    if re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        return text
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'


def without_secrets(shell_line: str) -> str:
    """The job has the environment that it was submitted from, so it can read them itself."""
    return re.sub(r"\$\{oc\.env:(\w+)\}", r"${\1}", redact(shell_line))
