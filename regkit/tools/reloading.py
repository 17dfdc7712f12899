"""For `regkit verify`: loads each of a run's exports, and calls it as the trained model was."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regkit.components.hf.model import explained
from regkit.debug.non_finite import tensors_in
from regkit.engine.modes import modes_of, set_modes
from regkit.experiment.run import Run
from regkit.kinds.records import Step
from regkit.registry.errors import UserError
from regkit.runs.weights import saved_with
from regkit.runtime import devices, world
from regkit.runtime.seeding import generators_restored
from regkit.runtime.torch_private.dispatch import tree_map_only
from regkit.weights.packing import Packed, pack

_TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 2e-2}
_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


class OneCall:
    """Writes the arguments of a call of the model, and what the final weights give for them."""

    def __init__(self, file: Path, precision: str) -> None:
        self.file, self.precision = file, precision
        self._calls: list[Packed] = []

    not_checkpointed = ("_calls",)

    def around_step(self, step: Step) -> Iterator[None]:
        def save(_: Any, arguments: Any, options: Any) -> None:
            with suppress(UserError):  # they hold other objects than tensors and containers
                self._calls[:] = [pack([arguments, options]).copied()]

        with ExitStack() as stack:
            if step.model is not None and not isinstance(step.model, torch.jit.ScriptModule):
                stack.enter_context(step.model.register_forward_pre_hook(save, with_kwargs=True))
            yield

    def around_eval(self, step: Step) -> Iterator[None]:
        if step.is_export and self._calls:
            modes, call = modes_of([step.model]), self._calls[0].copied().unpack()
            outputs = _outputs(step.model.eval(), call, devices.current(), self.precision)
            set_modes(modes)
            if world.current().rank == 0:
                pack([self._calls[0].unpack(), outputs]).copied().write(self.file)
        yield


def _outputs(model: Any, call: Any, device: torch.device, precision: str) -> list[Tensor]:
    arguments, options = tree_map_only(Tensor, lambda each: each.to(device), call)
    autocast = torch.autocast(device.type, _HALF.get(precision), enabled=precision in _HALF)
    with generators_restored(device), torch.no_grad(), autocast:
        torch.manual_seed(0)
        outputs = model(*arguments, **options)
    found = tensors_in(getattr(outputs, "logits", outputs))
    return [each.float().cpu() for each in found if each.is_floating_point()]


def compare(run: Run, file: Path) -> Iterator[tuple[str, str, str]]:
    """Yield the name of each way of loading, with a verdict and its detail."""
    if not file.exists():
        yield "its export", "skipped", "the last step does not call the model itself on tensors"
        return
    device, precision = run.trainer["device"], run.trainer["precision"]
    if device == "xla":
        yield "its export", "skipped", "it is not supported on XLA"
        return
    is_half = run.config["model"].get("dtype") == "bfloat16"  # whose adapters merge in float32
    device, tolerance = devices.choose(device), _TOLERANCE["bf16" if is_half else precision]
    for title, load in _loaders(run).items():
        if load is None:
            yield title, "skipped", "no folder holds the weights that the adapters were trained on"
            continue
        call, expected = Packed.read(file).unpack()
        found = _outputs(load().to(device).eval(), call, device, precision)
        gap = max(map(_gap, expected, found), default=0.0)
        if gap <= tolerance and len(found) == len(expected):
            yield title, "same", f"outputs within {tolerance:g}"
        else:
            hint = "Training has changed something that this export does not hold."
            yield title, "differs", f"the outputs, by {gap:.2g} of the largest.\n{hint}"


def _gap(expected: Tensor, found: Tensor) -> float:
    if expected.shape != found.shape:
        return 1.0
    expected, found = (each.nan_to_num(0, 0, 0) for each in (expected, found))
    return (
        float((expected - found).abs().max() / expected.abs().max().clamp(min=1e-12))
        if found.numel()
        else 0.0
    )


def _loaders(run: Run) -> dict[str, Callable[[], Any] | None]:
    loaders: dict[str, Callable[[], Any] | None] = {"load_model": run.load_model}
    exported, adapters = run.dir / "hf", run.dir / "adapter"
    if not exported.is_dir():
        return loaders
    import transformers

    name = json.loads((exported / "config.json").read_bytes())["architectures"][0]
    if (kind := getattr(transformers, name, None)) is None:  # a class of the user's
        return loaders
    config = kind.config_class.from_pretrained(exported)

    def load(source: Any, **options: Any) -> Any:
        with explained(str(source)):
            return kind.from_pretrained(source, use_kernels=False, **options)

    def on_base(source: str) -> Any:
        import peft

        text, then = config.get_text_config(), kind.config_class.from_pretrained(source)
        tokens = getattr(text, "vocab_size", None)
        config.tie_word_embeddings = getattr(then, "tie_word_embeddings", False)
        text.vocab_size = getattr(then.get_text_config(), "vocab_size", None)
        base = load(source, config=config, dtype=config.dtype, ignore_mismatched_sizes=True)
        if tokens != text.vocab_size:
            base.resize_token_embeddings(tokens)
        return peft.PeftModel.from_pretrained(base, adapters)

    if not saved_with(run.weights_file).left_out_adapters:
        loaders["hf/"] = lambda: load(exported)
    if adapters.is_dir():
        settings = json.loads((adapters / "adapter_config.json").read_bytes())
        source = settings["base_model_name_or_path"]
        loaders["adapter/ on its base"] = (lambda: on_base(source)) if source else None
    return loaders
