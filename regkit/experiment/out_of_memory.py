"""Suggests how to resume a run that is out of memory, with the bit-identical ways first."""

import shlex
import traceback
from collections.abc import Iterator
from typing import Any

from regkit.engine.evaluation import Evaluator
from regkit.engine.settings import RunSettings
from regkit.engine.step import JobStep
from regkit.engine.strategies import layers
from regkit.kinds.batch_layout import TokenLayout
from regkit.runs.text import show_path

_SAME_BITS, _SAME_WEIGHTS = "with the same bits", "with the same weights"
_SAME_UPDATES = "with other last bits, random draws and BatchNorm statistics"


def advice(error: BaseException, settings: RunSettings, model: Any, task: Any) -> str:
    frames = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    if Evaluator.evaluate.__code__ in frames:
        ways = list(_for_evaluation(settings))
    elif JobStep.update.__code__ in frames:  # the activations are gone by then
        ways = []
    else:
        ways = list(_for_passes(settings, model, task))
    if settings.trainer.strategy == "ddp" and not settings.trainer.exact:
        ways.append(("with the weights shared out among several GPUs", "trainer.strategy=fsdp"))
    resume = f"regkit resume {shlex.quote(show_path(settings.run.dir))}"
    lines = "".join(f"\n  {resume} {override}\n    {effect}" for effect, override in ways)
    return (
        f"To go on in less memory, try in this order:{lines}" if ways else "It needs more memory."
    )


def _for_evaluation(settings: RunSettings) -> Iterator[tuple[str, str]]:
    usual = 2 if settings.trainer.batch_tokens else settings.layout.micro_batch_size
    if (size := settings.trainer.eval_batch_size or usual) > 1:
        yield _SAME_WEIGHTS, f"trainer.eval_batch_size={size // 2}"


def _for_passes(settings: RunSettings, model: Any, task: Any) -> Iterator[tuple[str, str]]:
    trainer, layout = settings.trainer, settings.layout
    is_on = trainer.activation_checkpointing or trainer.fsdp.activation_checkpointing
    has_blocks = model is not None and next(layers.repeated_blocks(model), None) is not None
    if has_blocks and not is_on and settings.device.type != "xla":
        # A transformers model then goes without its KV cache, which may round otherwise.
        may_round = trainer.compile or trainer.compile_blocks or hasattr(model, "can_generate")
        effect = "with the same result, up to rounding" if may_round else _SAME_BITS
        yield effect, "trainer.activation_checkpointing=true"
    if getattr(task, "whole_batch", False):
        return
    if isinstance(layout, TokenLayout):
        if (tokens := layout.micro_tokens or layout.tokens // layout.processes) > layout.longest:
            yield _SAME_UPDATES, f"trainer.micro_batch_tokens={max(layout.longest, tokens // 2)}"
    elif (size := layout.micro_batch_size) > 1:
        smaller = next(each for each in range(size // 2, 0, -1) if size % each == 0)
        yield _SAME_UPDATES, f"trainer.micro_batch_size={smaller}"
