"""The loops that regkit is measured against: python loops.py NAME STEPS trains once.

Each calls `tick()` after every step.
"""

import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler
from work import BATCH, DEVICE, MOMENTUM, RATE, Pairs, network, optimizer_for

Tick = Callable[[], None]


def _batches(loader: Any, steps: int) -> Iterator[Any]:
    return itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps)


def _by_hand(model: Any, optimizer: Any, loader: Any, steps: int, tick: Tick) -> None:
    for inputs, labels in _batches(loader, steps):
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        tick()


def bare(steps: int, tick: Tick) -> None:
    model = network()
    _by_hand(model, optimizer_for(model), DataLoader(Pairs(), BATCH, shuffle=True), steps, tick)


def bare_fused(steps: int, tick: Tick) -> None:
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE, momentum=MOMENTUM, fused=True)
    _by_hand(model, optimizer, DataLoader(Pairs(), BATCH, shuffle=True), steps, tick)


def bare_ddp(steps: int, tick: Tick) -> None:
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(network())
    loader = DataLoader(Pairs(), BATCH // 2, sampler=DistributedSampler(Pairs()))
    _by_hand(model, optimizer_for(model), loader, steps, tick)


def bare_gpt(steps: int, tick: Tick) -> None:
    """nanoGPT's loop, with regkit's model and torch's default AdamW."""
    import regkit

    run = regkit.Run(os.environ["GPT_RUN"])
    model, tokens = run.load_model().train(), torch.randint(65, (1_000_000,))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(steps):
        windows = torch.stack(
            [tokens[at : at + 65] for at in torch.randint(len(tokens) - 65, (12,))]
        )
        optimizer.zero_grad()
        cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        tick()


def bare_on_device(steps: int, tick: Tick) -> None:
    model = network().to(DEVICE)
    batches = (
        [each.to(DEVICE, non_blocking=True) for each in batch]
        for batch in _batches(DataLoader(Pairs(), BATCH, shuffle=True), steps)
    )
    _by_hand(model, optimizer_for(model), batches, steps, tick)


def bare_gpt_bf16(steps: int, tick: Tick) -> None:
    """nanoGPT's loop for a GPU, with its pinned batches and fused AdamW, and regkit's model."""
    import regkit

    run = regkit.Run(os.environ["GPT_RUN"])
    model, tokens = run.load_model().to(DEVICE).train(), torch.randint(65, (1_000_000,))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    batch, length = run.config["trainer"]["batch_size"], model.context + 1
    for _ in range(steps):
        starts = torch.randint(len(tokens) - length, (batch,)).tolist()
        windows = torch.stack([tokens[at : at + length] for at in starts])
        if DEVICE == "cuda":
            windows = windows.pin_memory().to(DEVICE, non_blocking=True)
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        tick()


def accelerate(steps: int, tick: Tick) -> None:
    from accelerate import Accelerator

    helper, model = Accelerator(cpu=True), network()
    parts = model, optimizer_for(model), DataLoader(Pairs(), BATCH, shuffle=True)
    model, optimizer, loader = helper.prepare(*parts)
    for inputs, labels in _batches(loader, steps):
        optimizer.zero_grad()
        helper.backward(cross_entropy(model(inputs), labels))
        optimizer.step()
        tick()


def lightning_module(tick: Tick = lambda: None) -> Any:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = network()

        def training_step(self, batch: Any) -> torch.Tensor:
            return cross_entropy(self.model(batch[0]), batch[1])

        def on_train_batch_end(self, *_: Any) -> None:
            tick()

        def configure_optimizers(self) -> Any:
            return optimizer_for(self)

        def train_dataloader(self) -> Any:
            return DataLoader(Pairs(), BATCH, shuffle=True)

    return Module()


def lightning(steps: int, tick: Tick) -> None:
    import lightning

    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, **off)
    trainer.fit(lightning_module(tick))


def transformers(steps: int, tick: Tick) -> None:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class OnPairs(Trainer):
        def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> torch.Tensor:
            return cross_entropy(model(inputs["x"]), inputs["y"])

    class Ticking(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    def collate(samples: Any) -> dict[str, Any]:
        return dict(zip("xy", torch.utils.data.default_collate(samples), strict=True))

    off = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "max_grad_norm": 0}
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            use_cpu=True,
            remove_unused_columns=False,
            **off,
        )
        model = network()
        OnPairs(
            model,
            arguments,
            collate,
            Pairs(),
            optimizers=(optimizer_for(model), None),
            callbacks=[Ticking()],
        ).train()


def lora_trainer(steps: int, tick: Tick) -> None:
    """The shipped `lora_finetune`."""
    import peft
    from transformers import (
        AutoModelForCausalLM,
        AutoTokenizer,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    class Ticking(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick()

    base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    targets = ["c_attn", "c_proj", "c_fc"]
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets, fan_in_fan_out=True)
    with open("text.txt") as file:
        tokens = AutoTokenizer.from_pretrained(base.name_or_path).encode(file.read(), verbose=False)
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, 128, 128)]
    off = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch, max_steps=steps, per_device_train_batch_size=4, learning_rate=1e-3, **off
        )
        model = peft.get_peft_model(base, lora)
        Trainer(model, arguments, train_dataset=rows, callbacks=[Ticking()]).train()


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]), lambda: None)
