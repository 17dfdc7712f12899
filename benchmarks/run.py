"""python benchmarks/run.py PEERS_PYTHON [NAME ...] prints medians and quartiles of ratios."""

import contextlib
import logging
import os
import sys
import tempfile

os.environ |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

import checks
import commands
import data
import growth
import saving
import searching
import steps
import studies
import token_budget

ALL = [
    *(steps.small, steps.lightning, steps.guards, steps.two_processes, steps.gpt, steps.exact),
    *(steps.lora, token_budget.token_budget, data.table, data.text, data.tokens, data.images),
    *(commands.start, commands.looking, commands.sweeps, searching.search, studies.study),
    *(saving.checkpoints, saving.sharded_checkpoints, saving.resuming, saving.resume_memory),
    token_budget.resume_by_tokens,
    *(saving.memory, growth.growth, growth.fsdp_tensors, checks.checks),
]

if __name__ == "__main__":
    logging.getLogger("regkit").setLevel(logging.WARNING)
    peers, names = os.path.abspath(sys.argv[1]), sys.argv[2:]
    known = {each.__name__: each for each in ALL}
    for benchmark in [known[name] for name in names] or ALL:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            benchmark(peers)
