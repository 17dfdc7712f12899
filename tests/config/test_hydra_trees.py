"""Config trees that were written for a Hydra app."""

import pytest
from support import write

import regkit
from regkit.config.compose import compose


@pytest.mark.parametrize("entry", ["hydra: default", "hydra/default"])
def test_a_group_for_hydras_own_settings_is_left_out(entry):
    write("hydra/default.yaml", "defaults:\n  - override job_logging: colorlog\nrun: {dir: x}\n")
    tree = compose(write("exp.yaml", f"defaults:\n  - _self_\n  - {entry}\nseed: 3\n"))
    assert (tree.data["seed"], "hydra" in tree.data) == (3, False)


def test_the_search_path_is_interpolated(monkeypatch, tmp_path):
    write("lab/vars/big.yaml", "width: 9")
    monkeypatch.setenv("LAB", str(tmp_path / "lab"))
    config = {"defaults": [{"vars": "big"}], "hydra": {"searchpath": ["file://${oc.env:LAB}"]}}
    assert compose(config).data["vars"] == {"width": 9}


@pytest.mark.parametrize(
    ("paths", "words"),
    [("lab", "takes a list"), ([1], "takes a list"), (["${oc.env:NO_LAB}"], "NO_LAB")],
)
def test_a_wrong_search_path(paths, words):
    with pytest.raises(regkit.ConfigError, match=f"(?s)hydra.searchpath.*{words}"):
        compose({"hydra": {"searchpath": paths}})
