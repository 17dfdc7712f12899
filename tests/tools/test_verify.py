import re

import pytest
from support import add_parts, cli

from regkit.tools.verify import verify

pytestmark = pytest.mark.usefixtures("project")


def test_a_sound_experiment_passes_and_leaves_nothing(project):
    output = cli("verify", "exp.yaml", "trainer.micro_batch_size=2", "model.norm=true")
    assert re.findall(r"(?m)^\w+", output) == ["same"] * 3
    assert "bit-identical for 6 steps" in output
    assert sorted(path.name for path in project.iterdir()) == ["exp.yaml", "parts.py"]


def test_a_hidden_generator_is_found_in_each_comparison():
    add_parts(
        """
        @regkit.Dataset.register
        class Hidden(Rows):
            generator = random.Random(0)
            def __getitem__(self, index):
                row, label = super().__getitem__(index)
                return row + self.generator.random(), label
        """
    )
    output = cli("verify", "exp.yaml", "data.train=hidden", expect=1)
    found = re.findall(r"first at step (\d+): the batch at position (\d+) \(samples \d", output)
    assert found == [("4", "0"), ("2", "0"), ("1", "1")]
    assert "reseed(seed)" in output


def test_unsaved_state_is_named_by_its_tensor():
    add_parts(
        """
        @regkit.Hook.register
        class Forgetful:
            count = 0
            def before_update(self, step):
                self.count += 1
                step.model.head.bias.grad += self.count
        """
    )
    finding = next(verify("exp.yaml", ["hooks.forgetful=true"], 4))
    assert finding.verdict == "differs"
    assert "first at step 3: the tensor head.bias" in finding.detail
