"""docs/api.md is written by hand, so these tests hold it to the code, in both directions."""

import importlib
import inspect
import re

import pytest
from support import ROOT

import regkit
from regkit.kinds.contracts import KINDS

PAGE = (ROOT / "docs/api.md").read_text()
SECTIONS = dict(re.findall(r"^## `(.+)`\n((?s:.*?))(?=^## )", PAGE, re.MULTILINE))
MODULES = [name for name in SECTIONS if name.startswith("regkit")]
FOR_REGKIT_ITSELF = {
    "Loop": {"before_training", "current_step", "record_progress", "retest", "run"},
    "JobStep": {"finish", "peek_batches", "probed", "stop_and_skip_requests", "refuse_late_skip"},
}
SETS_FOR_ITS_OWN_PROCESSES = {"ATTEMPT", "CORES", "SUPERVISED", "WARNING_SECONDS"}


def owner_of(section):
    return importlib.import_module(section) if section in MODULES else getattr(regkit, section)


def rows_of(section):
    """Yield each row's first cell and its second, as lists of a name and its arguments."""
    for cells in re.findall(r"^\| (`.*?) \|(.*)\|$", SECTIONS[section], re.MULTILINE):
        yield [re.findall(r"`(\w+)(\([^`]*\))?`", cell) for cell in cells]


def members_of(cls):
    names = set()
    for base in (base for base in cls.__mro__ if base.__module__.startswith("regkit")):
        names |= {*vars(base), *inspect.get_annotations(base)}
        names |= set(
            re.findall(r"self\.(\w+)(?=(?:, self\.\w+)*(?::.*)? = )", inspect.getsource(base))
        )
    return {n for n in names if n[0] != "_"} - FOR_REGKIT_ITSELF.get(cls.__name__, set())


def arguments_of(function):
    parameters = (p for p in inspect.signature(function).parameters.values() if p.name != "self")
    # A dataclass's signature does not show a default that a factory makes.
    return [
        (p.name, repr(p.default).replace("<factory>", "{}"), max(p.kind, p.POSITIONAL_OR_KEYWORD))
        for p in parameters
    ]


@pytest.mark.parametrize("section", SECTIONS)
def test_a_table_lists_exactly_the_public_names(section):
    owner = owner_of(section)
    listed = {name for names, _ in rows_of(section) for name, _ in names}
    assert listed == (set(owner.__all__) if section in MODULES else members_of(owner))


@pytest.mark.parametrize("section", SECTIONS)
def test_the_arguments_and_defaults_are_those_of_the_code(section):
    documented, real = {}, {}
    for names, members in rows_of(section):
        owner = owner_of(section)
        first = getattr(owner, names[0][0], None)
        calls = [(owner, *each) for each in names]
        calls += [(first, *each) for each in members if each[1] and hasattr(first, each[0])]
        for holder, name, arguments in calls:
            if arguments or inspect.isroutine(getattr(holder, name, None)):
                documented[name] = arguments and arguments_of(eval(f"lambda {arguments[1:-1]}: 0"))
                real[name] = arguments_of(getattr(holder, name))
    assert documented == real


def test_the_page_names_every_member_of_a_public_class():
    """The kinds' members are on a generated page."""

    def named_for(cls):
        """In the class's own section, or in a row that begins with it or with a base class."""
        names = [base.__name__ for base in cls.__mro__]
        rows = re.findall(rf"^\| [^|]*`(?:{'|'.join(names)})\b.*", PAGE, re.MULTILINE)
        text = "\n".join([*rows, *(SECTIONS.get(name, "") for name in names)])
        return set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", text))))

    public = [getattr(m, name) for m in map(importlib.import_module, MODULES) for name in m.__all__]
    classes = [each for each in public if inspect.isclass(each) and each not in KINDS]
    assert {f"{c.__name__}.{n}" for c in classes for n in members_of(c) - named_for(c)} == set()


def test_the_page_lists_exactly_the_environment_variables():
    source = "".join(file.read_text() for file in (ROOT / "regkit").rglob("*.py"))
    read = set(re.findall(r'"REGKIT_(\w+[A-Z])"', source)) - SETS_FOR_ITS_OWN_PROCESSES
    assert set(re.findall(r"`REGKIT_(\w+)`", PAGE)) == read
