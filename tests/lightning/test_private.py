"""The installed Lightning has the private names that regkit uses, and only one file uses them."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import lightning
import pytest
from support import ROOT

from regkit.experiment.lightning import private

FILE = Path(private.__file__)


def _private_names(file):
    """Those of other objects than `self`, and those in the strings of tables."""
    found = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
            found |= set() if ast.unparse(node.value) == "super()" else {node.attr}
        elif isinstance(node, ast.Constant) and str(node.value).isidentifier():
            found.add(str(node.value))
    return {each for each in found if each.startswith("_") and not each.endswith("__")}


def _names_in(package):
    folder = Path(importlib.import_module(package).__file__).parent
    text = " ".join(each.read_text() for each in folder.rglob("*.py"))
    return set(re.findall(r"\w+", text))


@pytest.mark.parametrize("packages", [["lightning"], ["pytorch_lightning", "lightning_fabric"]])
def test_each_private_name_exists(packages):
    names = _private_names(FILE)
    assert len(names) > 40
    assert not names - set().union(*map(_names_in, packages))


@pytest.mark.parametrize("point", private._WRAPPED)
def test_each_wrapped_method_exists(point):
    inside = private.Internals(lightning.Trainer(accelerator="cpu", logger=False))
    owner, name = private._WRAPPED[point]
    assert inspect.ismethod(getattr(inside._find(owner), name))


def test_no_other_file_has_one():
    others = [*FILE.parent.glob("*.py"), *(ROOT / "regkit/components/lightning").glob("*.py")]
    used = {name for file in others if file != FILE for name in _private_names(file)}
    of_torch, in_format_strings = {"_iterator"}, {"_", "_dataloader"}
    assert not (used - of_torch - in_format_strings) & _names_in("lightning")
