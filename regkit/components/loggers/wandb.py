"""Mirrors a run to Weights & Biases."""

import html
import importlib
import logging
import netrc
import os
import secrets
import threading
import urllib.error
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import urlsplit

from regkit.kinds.logged import Image
from regkit.registry.errors import require
from regkit.runs.folder import updating
from regkit.runs.sweeps import SweepFolder, is_sweep

_PROBE_SECONDS, _INIT_SECONDS, _FINISH_SECONDS = 3, 6, 120
_log = logging.getLogger(__name__)


def _has_login(server: str) -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    with suppress(OSError, netrc.NetrcParseError):
        return bool(netrc.netrc(os.environ.get("NETRC")).authenticators(urlsplit(server).netloc))
    return False


def _answers(server: str) -> bool:
    """In a thread, because no time-out covers looking a name up."""
    answered: list[bool] = []

    def ask() -> None:
        try:
            urllib.request.urlopen(server, timeout=_PROBE_SECONDS).close()
            answered.append(True)
        except (OSError, ValueError) as error:
            answered.append(isinstance(error, urllib.error.HTTPError) and error.code < 500)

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
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # to a host that no config names
        wandb: Any = importlib.import_module("wandb")
        self.run, self.wandb = run, wandb
        usual = wandb.setup().settings
        mode = self.mode or usual.mode
        server = self.settings.get("base_url") or usual.base_url
        problem = None
        if mode == "online" and not _has_login(server):
            problem = "has no login (`wandb login`)"
        elif mode == "online" and not _answers(server):
            problem = f"cannot reach {server}"
        else:
            try:
                self._start(mode)
            except wandb.Error as error:
                if mode != "online":
                    raise
                problem = f"did not start ({str(error).splitlines()[0][:120]})"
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
        with updating(run) as record:
            identity = record.setdefault("wandb_id", secrets.token_hex(6))
        name = f"{record['name']}/{run.dir.name}"
        if record.get("in_sweep") and is_sweep(run.dir.parent):
            group = group or f"{SweepFolder(run.dir.parent).record['name']}/{run.dir.parent.name}"
            name = f"{run.dir.parent.name}/{run.dir.name}"
        quiet = dict.fromkeys(
            ["x_disable_stats", "x_disable_machine_info", "x_disable_meta"], not self.system_metrics
        )
        # Capturing the console would take sys.stdout from the progress bar and the debugger.
        settings = quiet | {"console": "off", "silent": True, "init_timeout": _INIT_SECONDS}
        if "finish_timeout" in self.wandb.Settings.model_fields:
            settings["finish_timeout"] = _FINISH_SECONDS
        self._mirror = self.wandb.init(
            id=identity,
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            mode=mode,
            project=self.project
            or os.environ.get("WANDB_PROJECT")
            or record["name"].replace("/", "-"),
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

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        self._mirror.log(
            {"step": step} | {name: self._media(each) for name, each in values.items()}
        )

    def _media(self, value: Any) -> Any:
        if isinstance(value, Image):
            return self.wandb.Image(value.pixels)
        if isinstance(value, str):
            return self.wandb.Html(f"<pre>{html.escape(value)}</pre>")
        return value

    def close(self, status: str) -> None:
        mirror, self._mirror = self._mirror, None
        if mirror is None:
            return
        try:
            for file in sorted(
                each for each in self.run.dir.glob("profile/**/*") if each.is_file()
            ):
                mirror.save(file, base_path=self.run.dir, policy="now", glob=False)
                if file.suffix == ".html":
                    mirror.log(
                        {
                            f"profile/{file.stem}": self.wandb.Html(
                                file.read_text(encoding="utf-8"), inject=False
                            )
                        }
                    )
            mirror.summary.update(self.run.summary | {"status": status})
            if status == "stopped":
                mirror.mark_preempting()
        finally:
            mirror.finish(exit_code=0 if status == "finished" else 1)
