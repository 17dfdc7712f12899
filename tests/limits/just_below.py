"""Input just below each limit works under a memory cap. Slow, so it runs only when named."""

from pathlib import Path

import pytest
from limit_support import IMAGES, capped, code_of, extend, variables
from PIL import Image
from support import write

import regkit

pytestmark = pytest.mark.usefixtures("project")


def run(*overrides):
    """Through to a rank, which reads the larger config.yaml that regkit has saved."""
    capped("run", "exp.yaml", "trainer.steps=1", *overrides, "--out=out")
    assert regkit.Run("out").status == "finished"
    return regkit.Run("out")


def test_a_config_of_one_mebibyte():
    words = "a b " * ((2**20 - 500) // 4)
    extend(f"vars: {{text: '{words}'}}\n")
    extend("#" * (2**20 - Path("exp.yaml").stat().st_size))
    done = run()
    assert done.config["vars"]["text"] == words
    assert done.config_file.stat().st_size > 2**20


def test_a_config_of_64_levels():
    extend("vars: " + "{a: " * 63 + "'${trainer.steps}'" + "}" * 63)
    assert str(run().config["vars"]) == "{'a': " * 63 + "1" + "}" * 63


def test_a_config_of_nearly_100_000_nodes():
    extend(f"vars: {{v0: &v {[0] * 9990}{''.join(f', v{n}: *v' for n in range(1, 10))}}}")
    assert run().config["vars"] == {f"v{n}": [0] * 9990 for n in range(10)}
    assert regkit.load_runs("out")[0]["config.vars.v9"] == [0] * 9990


def test_interpolations_of_nearly_one_mebibyte():
    extend(variables("x" * 2040, "'${vars.@}${vars.@}'", 8))
    assert len(run().config["vars"]["v8"]) == 2040 * 256


def test_a_sweep_of_10_000_points():
    write("exp.yaml", "{job: platform:system, vars: {a: 0}}")
    output = capped("sweep", "exp.yaml", "seed=range(100)", "vars.a=range(100)", "--dry-run")
    assert output.splitlines()[-1].split() == ["9999", "seed=99", "vars.a=99"]


def test_a_snapshot_of_nearly_256_mebibytes():
    code_of(255.9)
    copy = run().code_dir / "bulk/data0.py"
    assert copy.stat().st_size == int(255.9 * 2**20)
    copy.unlink()


def test_an_image_of_nearly_200_megapixels():
    Path("images/a").mkdir(parents=True)
    Image.new("RGBA", (14_142, 14_142)).save("images/a/big.tif", compression="packbits")
    assert run(*IMAGES, "~data.val").summary["train/loss"] > 0
