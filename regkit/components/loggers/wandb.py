"""Mirrors a run to Weights & Biases."""

import html
import importlib
import io
import logging
import os
import re
import secrets
import ssl
import sys
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from regkit import Image, require
from regkit.runs.folder import record_of
from regkit.runs.run_json import RunJson
from regkit.runs.sweeps import SweepFolder, is_sweep

_PROBE_SECONDS, _INIT_SECONDS, _FINISH_SECONDS = 5, 30, 120
# A stopped job has still to be requeued, and SLURM kills it 30 seconds after a SIGTERM.
_STOP_SECONDS = 10
_PROXIES = ("http_proxy", "https_proxy")
_log = logging.getLogger(__name__)


def _is_reachable(server: str) -> bool:
    """Return whether the server answers. It asks in a thread, as DNS look-ups have no timeout."""
    answered: list[bool] = []

    def ask() -> None:
        try:
            urllib.request.urlopen(server, timeout=_PROBE_SECONDS).close()
            answered.append(True)
        except urllib.error.HTTPError as error:
            answered.append(error.code < 500)
        except (OSError, ValueError) as error:  # wandb may trust a certificate that Python does not
            answered.append(isinstance(getattr(error, "reason", 0), ssl.SSLCertVerificationError))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_PROBE_SECONDS)
    return any(answered)


@dataclass
class Wandb:
    """One wandb run for each run, through every resume. A sweep is a group.

    Without a login or a connection it warns, and writes to wandb/ in the run folder, for
    `wandb sync`. `system_metrics` turns on wandb's own monitor and metadata, which record the
    command line and may ask a cloud's metadata server. `settings` go to `wandb.Settings`.
    """

    project: str | None = None
    entity: str | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    mode: Literal["online", "offline"] | None = None
    system_metrics: bool = False
    settings: dict[str, Any] = field(default_factory=dict)

    optional = True

    def __post_init__(self) -> None:
        self._mirror: Any = None

    @staticmethod
    def check_arguments() -> None:
        require("wandb", "PIL", extra="wandb", purpose="The logger 'wandb'")

    def open(self, run: Any) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # no config asks for telemetry
        wandb: Any = importlib.import_module("wandb")
        self.run, self.wandb = run, wandb
        usual = wandb.setup().settings
        mode = self.mode or usual.mode
        server = self.settings.get("base_url") or usual.base_url
        has_proxy = any(self.settings.get(name) or getattr(usual, name) for name in _PROXIES)
        self._project = self.project or usual.project
        problem = None
        if mode == "online" and not (has_proxy or _is_reachable(server)):
            problem = f"cannot reach {server}"
        else:
            try:
                self._start(mode)
            except (wandb.Error, TimeoutError) as error:
                if mode != "online":
                    raise
                cause = str(error).partition("\n")[0][:120]
                problem = f"did not start ({cause})"
                wandb.teardown()  # or its service would keep the id taken
        if problem:
            _log.warning(
                f"wandb {problem}, so it writes offline. Later: wandb sync "
                f"{run.dir}/wandb/offline-*"
            )
            self._start("offline")
        elif mode == "online":
            _log.info(f"wandb: {self._mirror.url}")

    def _start(self, mode: str) -> None:
        run, group = self.run, self.group
        identity, record = RunJson(run.dir).set_wandb_id(secrets.token_hex(6)), record_of(run)
        name = f"{record.name}/{run.dir.name}"
        if record.in_sweep and is_sweep(run.dir.parent):
            group = group or f"{SweepFolder(run.dir.parent).record['name']}/{run.dir.parent.name}"
            name = f"{run.dir.parent.name}/{run.dir.name}"
        quiet = dict.fromkeys(
            ["x_disable_stats", "x_disable_machine_info", "x_disable_meta"], not self.system_metrics
        )
        # Capturing the console would take sys.stdout from the progress bar and the debugger.
        settings = quiet | {"console": "off", "silent": True}
        settings |= {"init_timeout": _INIT_SECONDS, "finish_timeout": _FINISH_SECONDS}
        # With no terminal, a missing login is an error, and not a prompt that ranks wait on.
        with ExitStack() as stack:
            stack.callback(setattr, sys, "stdin", sys.stdin)
            sys.stdin = io.StringIO()
            self._mirror = self.wandb.init(
                id=identity,
                resume="allow",  # also offline, or syncing an attempt would overwrite the last
                reinit="create_new",
                mode=mode,
                project=self._project or re.sub(r"[/\\#?%:]", "-", record.name)[:128],
                entity=self.entity,
                group=group,
                name=name,
                tags=self.tags or None,
                dir=run.dir,
                config=run.config,
                allow_val_change=True,
                settings=self.wandb.Settings(**settings | self.settings),
            )
        # wandb's own step cannot go back, as a resume does, so ours is a value like any other.
        self._mirror.define_metric("*", step_metric="step")
        self._mode = mode

    def _with_service(self, work: Callable[[], None]) -> None:
        """Run `work`, and retry it once with a new wandb service if the old one has died.

        A SIGTERM to all of a job's processes ends that service before the run has stopped.
        """
        try:
            work()
        except Exception as error:
            if not (isinstance(error, ConnectionError) or ".mailbox" in type(error).__module__):
                raise
            with suppress(ConnectionError, SystemExit):
                self.wandb.teardown()
            self._start(self._mode)
            work()

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        row = {"step": step} | {name: self._media(each) for name, each in values.items()}
        self._with_service(lambda: self._mirror.log(row))

    def _media(self, value: Any) -> Any:
        if isinstance(value, Image):
            return self.wandb.Image(value.pixels)
        if isinstance(value, str):
            return self.wandb.Html(f"<pre>{html.escape(value)}</pre>")
        return value

    def close(self, status: str) -> None:
        if self._mirror is None:
            return
        if status != "stopped":
            self._with_service(lambda: self._finish(status))
            return
        background = ThreadPoolExecutor(1)
        finishing = background.submit(self._with_service, lambda: self._finish(status))
        background.shutdown(wait=False)  # the process waits for the rest as it exits
        if wait([finishing], _STOP_SECONDS).done:
            finishing.result()

    def _finish(self, status: str) -> None:
        mirror, folder = self._mirror, self.run.dir
        try:
            for file in sorted(each for each in folder.glob("profile/**/*") if each.is_file()):
                mirror.save(file, base_path=folder, policy="now", glob=False)
                if file.suffix == ".html":
                    page = self.wandb.Html(file.read_text(encoding="utf-8"), inject=False)
                    mirror.log({f"profile/{file.stem}": page})
            mirror.summary.update(self.run.summary | {"status": status})
            if status == "stopped":
                mirror.mark_preempting()
        finally:
            mirror.finish(exit_code=0 if status == "finished" else 1)
