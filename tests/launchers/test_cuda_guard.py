"""A process that only checks or launches never initialises CUDA."""

import os
from pathlib import Path

import pytest
import torch
from support import cli, train, write

import regkit
from regkit.registry.errors import UserError
from regkit.runtime import devices
from regkit.runtime.cuda_guard import CudaRefusedError, cuda_forbidden

pytestmark = pytest.mark.usefixtures("project")
GREEDY = "plugins=[parts.py,greedy.py]"


@pytest.fixture
def driver(monkeypatch):
    """Stands in for the two calls that start CUDA, and lists the processes that made them."""

    def start():
        with open("started", "a") as file:
            print(os.getpid(), file=file)
        return 2

    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", start, raising=False)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start)
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: -1)
    Path("started").touch()
    return lambda: list(map(int, Path("started").read_text().split()))


@pytest.mark.parametrize(
    "command",
    [
        "check exp.yaml",
        "check exp.yaml --build launcher.processes=2",
        "run exp.yaml launcher.processes=2",
        "run exp.yaml launcher=elastic",
        "run exp.yaml launcher=slurm --dry-run",
        "sweep exp.yaml seed=1,2",
    ],
)
def test_a_plugin_that_would_start_cuda_is_told_its_line(command):
    write("greedy.py", "import torch\n\nTABLE = torch.zeros(3).cuda()\n")
    output = cli(*command.split(), GREEDY, expect=2)
    assert "greedy.py:3 would initialise CUDA" in output
    assert "TABLE = torch.zeros(3).cuda()" in output
    assert "Traceback" not in output
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "code",
    [
        "torch.ones(1, device='cuda')",
        "torch.nn.Linear(1, 1).to('cuda')",
        "torch.cuda.get_device_name()",
        "torch.cuda.set_device(0)",
        "torch.cuda.get_rng_state()",
        "torch.cuda.synchronize()",
    ],
)
def test_each_way_to_start_it(code):
    write("greedy.py", f"import torch\n{code}\n")
    with pytest.raises(regkit.ConfigError, match=r"greedy.py:2 would initialise CUDA"):
        train(GREEDY, "launcher.max_restarts=1")


def test_the_line_is_the_helpers_and_harmless_calls_pass():
    write(
        "helper.py",
        "import torch\ntorch.manual_seed(0)\ntorch.cuda.is_available()\ntorch.cuda.init()",
    )
    write("greedy.py", "import helper")
    with pytest.raises(UserError, match=r"helper.py:4 would"):
        train(GREEDY, "launcher.processes=2")


def test_a_run_in_the_calling_process_may_use_cuda(driver, monkeypatch):
    monkeypatch.delattr(torch._C, "_cuda_getDeviceCount")  # the run itself stays on the CPU
    write("greedy.py", "import torch\ntorch.cuda.init()")
    assert train(GREEDY, "trainer.steps=1").status == "finished"
    assert driver() == [os.getpid()]


def test_the_guard_lasts_through_the_launch_and_no_longer():
    before = torch.cuda._lazy_init
    write(
        "greedy.py",
        """
        import regkit, torch

        @regkit.Launcher.register
        class Curious:
            def launch(self, run):
                torch.cuda.current_device()
        """,
    )
    with pytest.raises(CudaRefusedError, match=r"greedy.py:6"):
        train(GREEDY, "launcher=curious")
    assert torch.cuda._lazy_init is before


def test_gpus_are_counted_in_a_child(driver):
    with cuda_forbidden():
        assert torch.cuda.is_available()
        assert devices.count("cuda") == 2
    assert len(driver()) == 1
    assert os.getpid() not in driver()


def test_a_driver_that_fails_is_reported(driver, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: os._exit(1))
    with cuda_forbidden(), pytest.raises(UserError, match="cannot be counted"):
        torch.cuda.is_available()
