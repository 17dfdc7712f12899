"""Chooses torch's kernels for a run: deterministic ones, and true float32.

Some libraries take a slower path in deterministic mode, such as torchvision's roi_align.
"""

import functools
import logging
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from regkit.runs.run_json import RunJson
from regkit.runtime import active, xla
from regkit.runtime.patching import variable
from regkit.runtime.torch_private import INDUCTOR_CONFIG
from regkit.runtime.torch_private.dispatch import ATTENTION_BACKWARD, wrapped_kernels

_ALERT = (
    r"(?s)(.*?) (?:does not have a deterministic implementation|defaults to a non-deterministic)"
)
_WARN, _RAISE = 1, 2
"""torch's modes, by what an operator without a deterministic kernel does. 0 is off."""
_GPUS = ("cuda", "xpu")
_FIXES = {"nll_loss2d": "Give that loss logits of the shape (positions, classes), and flat labels."}
_log = logging.getLogger(__name__)
_one_thread = threading.RLock()
_watches: list["_Watch"] = []


@contextmanager
def float32_precision(precision: str | None, device: torch.device) -> Iterator[None]:
    """Apply `trainer.matmul_precision` to convolutions and RNNs too, which default to TF32."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    with ExitStack() as undo:
        if precision:
            for each in (backends.cuda.matmul, backends.mkldnn.matmul):
                undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
            with suppress(RuntimeError):  # if the user's code has set those, it cannot be read
                older = torch.get_float32_matmul_precision()
                undo.callback(torch.set_float32_matmul_precision, older)
            torch.set_float32_matmul_precision(precision)
        # Without the key, the user's code may have chosen with any of torch's settings.
        before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
        if precision or before == ("tf32", "tf32"):
            undo.callback(_set_cudnn_precision, *before)
            allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
            _set_cudnn_precision(*["tf32" if allows_tf32 else "ieee"] * 2)
        if device.type == "xla":
            xla.set_float32_precision(precision or "highest")
        yield


def _set_cudnn_precision(conv: str, rnn: str) -> None:
    cudnn: Any = torch.backends.cudnn
    cudnn.allow_tf32 = conv == "tf32"  # the older flag, which torch wants to agree with these
    cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = conv, rnn


@contextmanager
def deterministic(device: torch.device, is_strict: bool) -> Iterator[None]:
    """Use deterministic kernels. An operator without one raises if strict, or else is recorded."""
    # cuBLAS reads it once, so it stays set.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    backends: Any = torch.backends
    with ExitStack() as undo:
        for name in ("FLASH_ATTENTION_DETERMINISTIC", "TORCHINDUCTOR_DETERMINISTIC"):
            undo.enter_context(variable(name, "1"))
        undo.callback(setattr, backends.cudnn, "benchmark", backends.cudnn.benchmark)
        backends.cudnn.benchmark = False
        # Filling costs a kernel for each allocation, and serves only code that reads such memory.
        utils: Any = torch.utils.deterministic
        undo.callback(setattr, utils, "fill_uninitialized_memory", utils.fill_uninitialized_memory)
        utils.fill_uninitialized_memory = False
        undo.callback(_set_mode, before := torch.get_deterministic_debug_mode())
        _set_mode(max(before, _RAISE if is_strict else _WARN))
        if device.type in _GPUS and not any(each.device.type in _GPUS for each in _watches):
            # Attention has deterministic kernels, but takes them only in torch's strict mode.
            undo.enter_context(wrapped_kernels(ATTENTION_BACKWARD, _strict))
            undo.callback(backends.cuda.enable_cudnn_sdp, backends.cuda.cudnn_sdp_enabled())
            backends.cuda.enable_cudnn_sdp(False)
        _watches.append(_Watch(device, undo))
        undo.callback(_watches.pop)
        check_settings()
        yield


def _set_mode(mode: int) -> None:
    if INDUCTOR_CONFIG in sys.modules:
        torch.use_deterministic_algorithms(mode > 0, warn_only=mode == _WARN)
    else:  # importing inductor takes seconds, and it will read its variable
        torch.set_deterministic_debug_mode(mode)


@contextmanager
def _strict() -> Iterator[None]:
    with _one_thread:  # under DataParallel, each GPU's backward pass has a thread
        mode = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode(mode and _RAISE)
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(mode)


def _bincount(x: torch.Tensor, minlength: int | None = None) -> torch.Tensor:
    return torch.bincount(x, minlength=len(torch.unique(x)) if minlength is None else minlength)


def check_settings() -> None:
    """Record each setting of `deterministic` that the user's code has undone."""
    if _watches:
        _watches[-1].check_settings()


class _Watch:
    """Logs each reason why a run cannot repeat once, and records it in run.json."""

    def __init__(self, device: torch.device, undo: ExitStack) -> None:
        self.device, self._undo = device, undo
        self._pid: int | None = os.getpid()
        """None after the run, when a handler that has wrapped this one may still call it."""
        self._seen: set[str] = set()
        undo.callback(self._close)

    def _catch_warnings(self) -> None:
        """Catch torch's nondeterminism warnings ahead of the user's own filters and handlers."""
        if not warnings.filters or warnings.filters[0][1] != re.compile(_ALERT, re.IGNORECASE):
            warnings.filterwarnings("always", _ALERT)
        if getattr(warnings.showwarning, "func", None) != self._show:
            warnings.showwarning = functools.partial(self._show, warnings.showwarning)

    def _close(self) -> None:
        self.check_settings()
        if getattr(warnings.showwarning, "func", None) == self._show:
            warnings.showwarning = warnings.showwarning.args[0]  # type: ignore[attr-defined]
        self._pid = None
        filters: Any = warnings.filters
        filters[:] = [each for each in filters if getattr(each[1], "pattern", "") != _ALERT]

    def _patch_torchmetrics(self) -> None:
        """Replace torchmetrics' `_bincount`, whose deterministic form can take gigabytes.

        It counts in a table of samples by classes, though torch's own count of integers is
        deterministic. Its code is swapped, because many modules have imported the function.
        """
        theirs = getattr(sys.modules.get("torchmetrics.utilities.data"), "_bincount", None)
        is_due = theirs and theirs.__code__ is not _bincount.__code__
        is_due = is_due and theirs and theirs.__code__.co_varnames[:2] == ("x", "minlength")
        if theirs and is_due and self.device.type in ("cpu", "cuda"):
            self._undo.callback(setattr, theirs, "__code__", theirs.__code__)
            theirs.__code__ = _bincount.__code__

    def _show(self, show: Callable[..., None], message: Any, *rest: Any, **options: Any) -> None:
        if self._pid is None or not (alert := re.match(_ALERT, str(message))):
            show(message, *rest, **options)
        elif os.getpid() == self._pid:  # a loader worker has one thread, so its kernels repeat
            fix = next((fix for name, fix in _FIXES.items() if name in alert[1]), "")
            self._record(alert[1], "has no deterministic kernel", fix)

    def check_settings(self) -> None:
        self._catch_warnings()
        self._patch_torchmetrics()
        if self.device.type not in _GPUS:
            return
        if torch.backends.cudnn.benchmark:
            self._record("cudnn.benchmark", "has been turned on", "Leave it off.")
        if not torch.are_deterministic_algorithms_enabled():
            self._record("use_deterministic_algorithms", "has been turned off", "Leave it on.")

    def _record(self, name: str, what: str, fix: str) -> None:
        if name not in self._seen and (folder := active.folder()):
            self._seen.add(name)
            if RunJson(folder).add_nondeterministic(name):
                effect = "so a repeat or a resume of this run may differ in its last bits"
                _log.warning(f"{name} {what}, {effect}. {fix}".rstrip())
