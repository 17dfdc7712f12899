import re
import shlex

import pytest
from support import ROOT, assert_same_weights, fake_gpus, spawn, write

pytestmark = pytest.mark.fake_cuda


def test_the_example_gives_the_same_bits_on_two_processes_of_a_machine_with_one_gpu():
    readme = (ROOT / "README.md").read_text()
    for name, text in re.findall(r"```\w+\n# (parts\.py|exp\.yaml)\n(.*?)```", readme, re.DOTALL):
        write(name, text)
    two = shlex.split(re.search(r"regkit (run .*processes=2.*)", readme)[1], comments=True)
    for out, command in {"one": ["run", "exp.yaml"], "two": two}.items():
        spawn(*command, "trainer.steps=3", "--out", out, variables=fake_gpus(1)).finish()
    assert_same_weights("one", "two")
