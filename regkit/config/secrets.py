"""Knows which environment variables are secret, and blanks their values."""

import os
import re

_SECRET_WORDS = {"KEY", "TOKEN", "SECRET", "PASSWORD"}


def is_secret(variable: str) -> bool:
    return not _SECRET_WORDS.isdisjoint(re.split(r"[^A-Z]+", variable.upper()))


def redact(text: str) -> str:
    """`text` without the value of any secret environment variable."""
    for variable, value in os.environ.items():
        if len(value) >= 6 and value in text and is_secret(variable):
            text = text.replace(value, f"${{oc.env:{variable}}}")
    return text
