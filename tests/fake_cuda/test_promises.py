"""What keeps a run on a GPU repeatable, and the command that tests it."""

import re

import pytest
from support import add_parts, cli, train

from regkit.runtime import devices
from regkit.tools.selftest.checks import Checks

pytestmark = pytest.mark.fake_cuda


def test_selftest_holds_on_two_gpus():
    output = cli("selftest")
    rows = re.findall(r"^(\w+) .* (\d x \w+) ", output, re.MULTILINE)
    assert rows[:10] == [("held", "1 x cuda")] * 5 + [("held", "2 x cuda")] * 5
    assert rows[10:] == [("skipped", "1 x cuda")] and "Fake GPU" in output
    assert "Using 1 of" not in output


def test_with_one_gpu_selftest_takes_the_cpu_only_for_several_processes(monkeypatch):
    monkeypatch.setattr(devices, "count", lambda kind: 1)
    setups = [str(setup) for _, setup, _ in Checks(None, "cuda").listed()]
    assert setups == ["1 x cuda"] * 5 + ["2 x cpu"] * 3 + ["1 x cuda"] * 3


def test_settings_that_the_users_code_undoes_are_recorded(device):
    add_parts(
        """
        @regkit.Hook.register
        class Hurries:
            def before_update(self, step):
                torch.backends.cudnn.benchmark = True
                torch.set_deterministic_debug_mode("default")
        """
    )
    recorded = train("hooks.hurries=true").read_record()["nondeterministic"]
    assert recorded == ["cudnn.benchmark", "use_deterministic_algorithms"]
    assert "nondeterministic" not in train("trainer.deterministic=false").read_record()
