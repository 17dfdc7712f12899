"""Tells a limit of the build check from a mistake of the user's, and says where either was met."""

import itertools
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from regkit.runtime.callers import package_of, users_line
from regkit.tools.build_check.fake_tensors import limit_behind
from regkit.tools.build_check.findings import Findings
from regkit.tools.build_check.real_values import CannotFollow


@contextmanager
def classifying_errors(findings: Findings) -> Iterator[None]:
    """A limit goes into the findings, and a mistake is raised."""
    try:
        yield
        findings.begin("")
    except (Exception, CannotFollow) as error:
        if not (limit := limit_behind(error) or _guess_behind(error, findings)):
            error.add_note(_location(error, findings))
            _drop_torch_frames(error)
            raise
        at = f" at {line}" if (line := users_line(error)) else ""
        findings.unchecked.insert(0, f"{findings.stage} and what follows. It stops{at}: {limit}")
        findings.checked = [each for each in findings.checked if each != findings.stage]
        findings.stage, findings.is_whole = "", False


def _guess_behind(error: BaseException, findings: Findings) -> str | None:
    """A made-up count can break any shape. Other guesses only trip the user's own checks."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_own_check = (last.line or "").startswith(("assert", "raise"))
    for line, value in reversed(findings.guesses.items()):
        is_just_above = (
            line and line.file == last.filename and 0 <= (last.lineno or 0) - line.number <= 3
        )
        if type(value) is int or (is_own_check and is_just_above):
            what = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
            return f"{what}, perhaps only because {line or 'torch'} got a made-up value"
    return None


def _location(error: BaseException, findings: Findings) -> str:
    lines = [f"Found in {findings.stage}."]
    if call := findings.shapes.culprit(error):
        name = findings.names().get(id(call.module), "module")
        what = f"{type(call.module).__name__}({call.module.extra_repr()})".removesuffix("()")
        lines.append(f"{name}, {what}, was given {call.takes}.")
    dataset = findings.stage.removeprefix("evaluation on ")
    if findings.stage == "the forward pass" or dataset in findings.data:
        dataset = dataset if dataset in findings.data else "train"
        if dataset in findings.data:
            lines.append(f"A batch of data.{dataset} is {findings.data[dataset][1]}.")
    return "\n  ".join(lines)


def _drop_torch_frames(error: BaseException) -> None:
    """An operator on fake tensors fails some thirty frames below the line that called it."""
    kept, entry = [], error.__traceback__
    while entry:
        frame = entry.tb_frame
        is_torchs = package_of(frame) == "torch" and frame.f_code.co_name != "forward"
        if not is_torchs and not frame.f_code.co_name.startswith("__torch_"):
            kept.append(entry)
        entry = entry.tb_next
    for each, following in itertools.zip_longest(kept, kept[1:]):
        each.tb_next = following
