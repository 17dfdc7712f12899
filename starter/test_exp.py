"""Run with: pytest"""

from pathlib import Path

import regkit

EXPERIMENT = Path(__file__).with_name("exp.yaml")


def test_it_learns(tmp_path):
    run = regkit.run(EXPERIMENT, ["trainer.steps=300"], out=tmp_path / "run")
    assert run.summary["val/accuracy"] > 0.8
