"""The limits that an environment variable can raise."""

import os

from regkit.registry.errors import UserError


def limit_from(variable: str, usual: int) -> int:
    text = os.environ.get(variable, "").strip() or str(usual)
    if not (text.isdecimal() and len(text) < 20):
        raise UserError(f"{variable} is {text!r}. Set it to a whole number, such as {usual * 2}.")
    return int(text)
