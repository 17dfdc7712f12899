import re

import pytest
from support import add_parts, cli

from regkit.tools.verify import verify

pytestmark = pytest.mark.usefixtures("project")


def differences(*overrides):
    findings = list(verify("exp.yaml", overrides, 4))
    return [finding for finding in findings if finding.verdict == "differs"]


def test_a_sound_experiment_passes_and_leaves_nothing(project):
    output = cli("verify", "exp.yaml", "trainer.micro_batch_size=2", "model.norm=true")
    assert re.findall(r"(?m)^\w+", output) == ["same"] * 5 + ["skipped", "same"]
    assert "draws from NumPy" in " ".join(output.split())
    assert "bit-identical for 6 steps" in output
    assert sorted(path.name for path in project.iterdir()) == ["exp.yaml", "parts.py"]


def test_state_that_the_export_lacks_is_found():
    add_parts(
        """
        @regkit.Hook.register
        class Shifts:
            def around_step(self, step):
                yield
                if step.number == 1:
                    step.model.not_checkpointed, inner = ("forward",), step.model.forward
                    step.model.forward = lambda inputs: inner(inputs + 1)
        """
    )
    found = [each.comparison for each in differences("hooks.shifts=true")]
    assert "the trained model against load_model" in found


def test_a_hidden_counter_is_found_in_each_comparison():
    add_parts(
        """
        count = 0

        @regkit.Dataset.register
        class Hidden(Rows):
            def __getitem__(self, index):
                global count
                row, label = super().__getitem__(index)
                count += 1
                return row + count / 50, label
        """
    )
    output = cli("verify", "exp.yaml", "data.train=hidden", expect=1)
    found = re.findall(r"first at step (\d+): the batch at position (\d+) \(samples \d", output)
    assert found == [("2", "0"), ("1", "1")]
    assert "depend on what was loaded" in " ".join(output.split())
    assert "keeps state of its own" in output


def test_unsaved_state_is_named_by_its_tensor():
    add_parts(
        """
        @regkit.Hook.register
        class Forgetful:
            count, not_checkpointed = 0, ("count",)
            def before_update(self, step):
                self.count += 1
                step.model.head.bias.grad += self.count
        """
    )
    [finding] = differences("hooks.forgetful=true")
    assert "interrupted after step 1, 2, 3" in finding.comparison
    assert "first at step 2: the tensor head.bias" in finding.detail


SCALING = """
    @regkit.Hook.register
    class Odd:
        scale, not_checkpointed = {start}, ("scale",)

        def before_update(self, step):
            step.model.head.bias.grad *= self.scale

        def {method}(self, step):
            yield
            {change}
"""


@pytest.mark.parametrize(
    ("start", "method", "change", "comparison", "detail"),
    [
        ("1 + hash('a') % 1000", "around_eval", "pass", "its repeat", "first at step 1"),
        (1, "around_step", "self.scale += step.number == 3", "interrupted", "first at step 4"),
        (1, "around_eval", "step.model.head.bias.data += 1", "every 2 steps", "first at step 3"),
    ],
    ids=["repeat", "late-stop", "cadence"],
)
@pytest.mark.slow
def test_what_only_one_comparison_shows(start, method, change, comparison, detail, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    add_parts(SCALING.format(start=start, method=method, change=change))
    [finding] = differences("hooks.odd=true", "optimizer=sgd")
    assert comparison in finding.comparison and detail in finding.detail


def test_the_export_is_compared():
    add_parts(
        """
        @regkit.Hook.register
        class Averaging:
            total, not_checkpointed = 0, ("total",)

            def around_step(self, step):
                yield
                self.total = self.total + step.model.head.bias.detach()

            def around_eval(self, step):
                if step.is_export:
                    step.model.head.bias.data = self.total / step.number
                yield
        """
    )
    [finding] = differences("hooks.averaging=true")
    assert "the exported tensor head.bias" in finding.detail


def test_what_the_run_warns_of_is_passed_on():
    keys = ["scheduler={_name_:step-lr,step_size:1,gamma:0.001}"]
    finding = next(verify("exp.yaml", keys, 6))
    assert finding.verdict == "warns" and "The learning rate has fallen" in finding.detail
