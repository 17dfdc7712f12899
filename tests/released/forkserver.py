"""Imports torch once, and forks a `python -m regkit` for each line of JSON on stdin.

It prints each exit status. It never imports regkit, so a child can take that from any tree.
"""

import gc
import json
import os
import runpy
import signal
import sys

import torch._dynamo  # noqa: F401

gc.freeze()
for line in sys.stdin:
    if pid := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
        continue
    arguments, folder, environment, output = json.loads(line)
    signal.alarm(120)  # ends a command that hangs
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment, COMMAND_PID=str(os.getpid()))
    with open(os.devnull) as nothing, open(output, "w") as file:
        for source, target in ((nothing, 0), (file, 1), (file, 2)):
            os.dup2(source.fileno(), target)
    sys.path.insert(0, environment["PYTHONPATH"])
    sys.argv[1:] = arguments
    runpy.run_module("regkit", run_name="__main__", alter_sys=True)
    break
