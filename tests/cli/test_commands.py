import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import REGKIT, add_parts, call, check, cli
from typer.testing import CliRunner

from regkit.cli import program
from regkit.kinds.contracts import KINDS

pytestmark = pytest.mark.usefixtures("project")


def invoke(*arguments, expect=0):
    result = CliRunner().invoke(program(), arguments)
    assert result.exit_code == expect, result.output
    return result.output


def test_help_imports_no_torch():
    output = call([sys.executable, "-X", "importtime", "-m", "regkit", "--help"])
    assert "resume" in output
    assert not re.search(r"\| +(torch|hydra|numpy)$", output, re.MULTILINE)


def test_check_prints_the_resolved_config():
    assert yaml.safe_load(invoke("check", "exp.yaml", "seed=3")) == check("seed=3")


def test_a_mistake_exits_2_without_a_traceback():
    output = cli("run", "exp.yaml", "model.widht=3", expect=2)
    assert output.startswith("The config has 1 mistake:")
    assert "Traceback" not in output


def test_an_exception_exits_1_with_the_users_traceback_once():
    add_parts("TinyNet.forward = lambda self, rows: rows.nothing")
    output = cli("run", "exp.yaml", expect=1)
    assert output.count("Traceback") == 1
    assert "failed at step 1:" in output
    assert f'{Path("parts.py").resolve()}", line' in output
    assert "regkit/engine" not in output and "regkit/launchers" not in output


def test_list():
    assert re.search(r"(?m)^model +cnn, gpt, hf, mlp$", invoke("list"))
    assert re.search(r"(?m)^mlp +Flattens each", invoke("list", "models"))
    assert "tiny-net (tiny)" in invoke("list", "Model", "--plugin", "exp.yaml")
    assert "Did you mean 'model'" in invoke("list", "modle", expect=2)


def test_describe():
    output = invoke("describe", "model", "tiny", "-p", "parts.py")
    assert re.search(r"Source: .*parts.py:\d+", output)
    assert re.search(r"width +8 +int", output)
    assert re.search(r"path +required +Path \| list\[Path\]", invoke("describe", "dataset", "text"))
    assert "Did you mean 'gpt'" in invoke("describe", "model", "gtp", expect=2)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_every_built_in_is_documented(kind):
    for name in kind.registered_names():
        assert kind.get_value_from_registry(name).__doc__
        assert "Source: /" in invoke("describe", kind.__name__, name)


def test_a_terminal_gets_a_bar_and_a_pipe_gets_lines():
    assert re.findall(r"(?m)^step (\d+)/20 ", cli("run", "exp.yaml"))[:3] == ["3", "5", "6"]
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*REGKIT, "run", "exp.yaml"],
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal:
        try:
            while chunk := terminal.read(4096):
                screen += chunk
        except OSError:  # how Linux says that the other side has closed
            pass
    assert process.wait() == 0
    assert re.search(r"━.*train/loss \d[\d.]+ ", screen.decode())  # whole, in 80 columns
    assert b"step 5/20" in screen and b"step 3/20" not in screen
