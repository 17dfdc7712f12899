"""Hooks that make a run go NaN, and that are careless with credentials."""

import logging
import os
import sys
from urllib.parse import quote, quote_plus

import regkit


@regkit.Hook.register
class Poison:
    """Makes a gradient NaN at one step."""

    def __init__(self, at: int | None = None):
        self.at = at

    def before_update(self, step):
        if step.number == self.at:
            step.model.head.weight.grad.fill_(float("nan"))


@regkit.Hook.register
class Database:
    """Prints and logs its credentials, and raises them at the step that OUTAGE_AT names."""

    def __init__(self, password: str, token: str, login: str, url: str, header: str):
        # The placeholder of a value that was not read again would pass for a kept secret.
        assert (password, login) == (os.environ["PGPASSWORD"], os.environ["WAREHOUSE"])
        self.told = (
            f"{password} {token!r} {login} {header} {url} {quote(login)} "
            f"postgres://me:{quote(password, safe='')}@db.invalid/{quote_plus(login)}"
        )

    def around_run(self, run):
        print("Connecting with", self.told)
        print("Connecting with", self.told, file=sys.stderr)
        logging.getLogger(__name__).warning("Connecting with %s", self.told)
        yield

    def before_update(self, step):
        if step.number == int(os.environ.get("OUTAGE_AT", 0)):
            raise ConnectionError(f"The database is down at step {step.number}: {self.told}")
