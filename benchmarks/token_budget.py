"""A chat fine-tune on mixed lengths, by a token budget and by transformers' grouping by length.

Both may pad a step to the same number of tokens, so they need the same memory. Each takes a whole
epoch, so the ratio of their times is the inverse of that of their real tokens a second.
"""

import itertools
import json
import pydoc_data.topics
import tempfile
import time
from pathlib import Path

import numpy
from commands import REGKIT
from steps import WORK
from timing import Measure, compare, wall_time

SOURCE, LONGEST, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, 2
CONVERSATIONS, LAYERS = 96, 6


def token_budget(peers: str) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SOURCE)
    tokenizer.save_pretrained("base")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SOURCE, num_hidden_layers=LAYERS, dtype="float32"
    )
    model.save_pretrained("base")
    words = " ".join(pydoc_data.topics.topics.values()).split()
    rng, rows = numpy.random.default_rng(0), []
    while len(rows) < CONVERSATIONS:
        start, (asked, said) = rng.integers(10_000), rng.lognormal([2, 3], 1).astype(int) + 1
        turns = words[start : start + asked], words[start + asked : start + asked + said]
        roles = zip(("user", "assistant"), turns, strict=True)
        messages = [{"role": role, "content": " ".join(each)} for role, each in roles]
        if len(tokenizer.apply_chat_template(messages)["input_ids"]) <= LONGEST:
            rows.append(json.dumps({"messages": messages}))
    Path("chats.jsonl").write_text("\n".join(rows))
    contestants = {"transformers' Trainer": _with_trainer, "regkit": _with_regkit}
    compare(f"an epoch of {CONVERSATIONS} conversations", 3, contestants)


_UNEVEN = """
import numpy, torch

class Uneven:
    def __init__(self, size: int):
        self.lengths = numpy.random.default_rng(0).integers(3, 91, size)

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return torch.full([64], index / len(self)), index % 10
"""


def resume_by_tokens(peers: str) -> None:
    Path("uneven.py").write_text(_UNEVEN)

    def resume_among(size: int) -> Measure:
        keys = f"data.train={{_name_:'uneven.py:Uneven',size:{size}}}", "trainer.batch_tokens=2048"
        wall_time(*REGKIT, "run", WORK, *keys, "--out", size)()
        ends = itertools.count(4)
        return lambda: wall_time(*REGKIT, "resume", size, f"trainer.steps={next(ends)}")()

    compare("resume for one step", 3, {f"{n:,} samples": resume_among(n) for n in (10**3, 10**7)})


def _with_regkit() -> float:
    import regkit

    times = []

    class Clock:
        def around_step(self, step: object) -> object:
            times.append(time.perf_counter())
            yield
            times.append(time.perf_counter())

    keys = "vars={path:chats.jsonl,source:./base}", "data.val=null", "loggers.console=false"
    keys += "data.train.packing=false", "data.train.split=all", "trainer.micro_batch_size=null"
    keys += (f"trainer={{epochs:1,batch_tokens:{BATCH * LONGEST},device:cpu,threads:1}}",)
    regkit.Hook.register(Clock)
    regkit.run("chat_finetune", [*keys, "hooks.clock=true"])
    return times[-1] - times[0]


def _with_trainer() -> float:
    import peft
    import transformers

    import regkit

    data = regkit.Dataset.get_value_from_registry("chat")(Path("chats.jsonl"), "./base", LONGEST)
    rows = [{name: each.tolist() for name, each in data[n].items()} for n in range(len(data))]
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
    off = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            train_sampling_strategy="group_by_length",
            **off,
        )
        collator = transformers.DataCollatorForSeq2Seq(data.tokenizer)
        done = transformers.Trainer(model, arguments, collator, rows).train()
    return float(done.metrics["train_runtime"])
