"""What a step costs."""

import itertools
import os
import pydoc_data.topics
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy
import work
from timing import HERE, compare, steps_of, wall_time

PEERS = ("accelerate", "lightning", "transformers")
WORK = HERE / "work.yaml"


def small(peers: str) -> None:
    numpy.savez("pairs.npz", x=work.INPUTS.numpy(), y=work.LABELS.numpy())
    with ExitStack() as stack:
        contestants = {
            "a bare loop": steps_of(stack, sys.executable, 100, "bare"),
            "regkit": steps_of(stack, sys.executable, 100, WORK),
            "regkit with arrays": steps_of(
                stack, sys.executable, 100, WORK, "data.train={_name_:arrays,path:pairs.npz}"
            ),
            "regkit with a user's task": steps_of(
                stack, sys.executable, 100, WORK, f"task={HERE / 'work.py'}:LossOnly"
            ),
            "a bare loop with fused=True": steps_of(stack, sys.executable, 100, "bare_fused"),
            **{name: steps_of(stack, peers, 100, name) for name in PEERS},
        }
        compare("step", 11, contestants, turns=10)


def lightning(peers: str) -> None:
    model = f"model={HERE / 'loops.py'}:lightning_module"
    ours = model, "job={_name_:lightning,trainer:{logger:false}}", "data.train=null"
    ours += "~task", "~optimizer", "~scheduler", "~trainer.batch_size"
    with ExitStack() as stack:
        contestants = {
            "Lightning's Trainer": steps_of(stack, sys.executable, 100, "lightning"),
            "the job lightning": steps_of(stack, sys.executable, 100, WORK, *ours),
        }
        compare("step of a LightningModule", 11, contestants, turns=10)


def guards(peers: str) -> None:
    with ExitStack() as stack:
        off = steps_of(stack, sys.executable, 100, WORK)
        on = steps_of(stack, sys.executable, 100, WORK, "hooks={nan-guard:true,watchdog:true}")
        compare("step", 15, {"regkit": off, "with nan-guard and watchdog": on}, turns=10)


def _two_ranks() -> list[dict[str, str]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {
            "WORLD_SIZE": "2",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe.getsockname()[1]),
        }
    return [shared | {"RANK": rank} for rank in "01"]


def two_processes(peers: str) -> None:
    with ExitStack() as stack:
        bare = steps_of(stack, sys.executable, 50, "bare_ddp", ranks=_two_ranks())
        ours = steps_of(stack, sys.executable, 50, WORK, ranks=_two_ranks())
        compare("step on two processes", 11, {"a bare DDP loop": bare, "regkit": ours}, turns=10)


def shakespeare_char() -> tuple[str, ...]:
    Path("text.txt").write_text("".join(map(chr, range(33, 98))) * 17_000)
    return (
        "shakespeare_char",
        "vars.path=text.txt",
        "~hooks.generate",
        "data.val=null",
        "trainer.log_every=10",
        "trainer.device=cpu",
    )


def gpt(peers: str) -> None:
    experiment = shakespeare_char()
    wall_time(
        sys.executable, "-m", "regkit", "run", *experiment, "trainer.steps=0", "--out", "gpt"
    )()
    os.environ["GPT_RUN"] = "gpt"
    with ExitStack() as stack:
        contestants = {
            "a hand-written loop": steps_of(stack, sys.executable, 10, "bare_gpt"),
            "regkit": steps_of(stack, sys.executable, 10, *experiment),
        }
        compare("step of shakespeare_char", 7, contestants, turns=4)


def lora(peers: str) -> None:
    Path("text.txt").write_text("".join(pydoc_data.topics.topics.values()))
    ours = "lora_finetune", "vars.path=text.txt", "~hooks.generate", "data.val=null"
    with ExitStack() as stack:
        contestants = {
            "transformers' Trainer": steps_of(stack, sys.executable, 1, "lora_trainer"),
            "regkit": steps_of(stack, sys.executable, 1, *ours, "trainer={log_every:1,device:cpu}"),
        }
        compare("a LoRA step of distilgpt2", 9, contestants)


def exact(peers: str) -> None:
    for processes, each in itertools.product((1, 2), (4, 1)):
        size = 12 // each  # each rank has the batch of the recipe
        cut = f"trainer.micro_batch_size={size}", f"trainer.batch_size={size * each * processes}"
        with ExitStack() as stack:
            contestants = {
                key: steps_of(
                    stack,
                    sys.executable,
                    10,
                    *shakespeare_char(),
                    *cut,
                    key,
                    ranks=_two_ranks() if processes == 2 else [{}],
                )
                for key in ("trainer.exact=false", "trainer.exact=true")
            }
            compare(f"{processes} x {each} micro-batches of {size}", 7, contestants, turns=2)
