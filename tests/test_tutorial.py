"""Follows docs/tutorial.md as a reader does, and compares all output that the page shows."""

import os
import re
import shlex
import signal

from support import ROOT, call, in_terminal, spawn, write
from test_docs import blocks

EXITS = {"widht": 2, "PowerCut": -signal.SIGKILL}


def assert_shows(output, shown):
    """Numbers and spacing depend on the machine, and `...` stands for any text."""

    def masked(text):
        return " ".join(re.sub(r"\d+(\.\d+)?(e-\d+)?", "0", text).split())

    pattern = ".*".join(re.escape(masked(piece)) for piece in shown.split("..."))
    assert re.fullmatch(pattern, masked(output)), f"{output}\nThe page shows:\n{shown}"


def follow_prompts(words, shown):
    terminal = in_terminal(*words, "debug.debugger=pdb")  # ipdb is among the dev extras
    for prompt, typed in re.findall(r"^(\(Pdb rank \d\) )(.*)", shown, re.MULTILINE):
        terminal.expect_exact(prompt)
        terminal.sendline(typed)
    return re.sub(r"\x1b\[[\d;?]*\w", "", terminal.finish())


def run(command, shown):
    program, *words = shlex.split(command)
    if program == "cd":
        os.chdir(*words)
    elif program != "regkit":
        assert_shows(call([program, *words]), shown)
    elif "(Pdb" in shown:
        assert_shows(follow_prompts(words, shown), shown)
    else:
        status = next((status for word, status in EXITS.items() if word in command), 0)
        assert_shows(spawn(*words).finish(status), shown)


def test_the_tutorial(tmp_path):
    os.chdir(write("home/.keep", "").parent)
    for block in blocks(ROOT / "docs/tutorial.md"):
        if block.file:
            write(block.file, block.text)
        elif block.language == "python":
            with open(re.match(r"# add to (\S+)", block.text)[1], "a") as file:
                file.write(block.text)
        else:
            for part in re.split(r"^\$ ", block.text, flags=re.MULTILINE)[1:]:
                run(*part.split("\n", 1))
    assert (tmp_path / "home/demo/predictions.csv").exists()
