import json
import shlex
from pathlib import Path

import pytest
from hypothesis import strategies as st
from omegaconf import OmegaConf
from property_support import PIECES, awkward, for_all
from support import check, mistakes, write

import regkit
from regkit.config.compose import compose, with_values
from regkit.config.overrides import quoted
from regkit.config.yaml_files import read_yaml, to_yaml
from regkit.sweeps.space import Space

KEYS = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map(".".join)
PLACES = [
    *("name", "seed", "model", "model._name_", "model@a", "data", "data.train.fetched", "job"),
    *("plugins.0", "hooks", "hooks.x", "loggers", "vars", "vars.a", "init", "launcher", "$"),
    *("trainer", "trainer.max_time", "optimizer.betas.1", "a..b"),
]
SCALARS = st.booleans() | st.integers() | st.floats(allow_nan=False) | st.none()
VALUES = SCALARS | st.text("ab 1") | st.lists(st.integers(), max_size=3)


@pytest.fixture
def empty():
    return compose({"vars": {}})


def variables(tree, *overrides):
    changed = with_values(tree, overrides)
    assert not changed.problems
    return changed.data["vars"]


@for_all(st.lists(st.tuples(KEYS, VALUES), max_size=5))
def test_overrides_set_what_omegaconf_would(empty, pairs):
    keys = [key for key, _ in pairs]
    pairs = [pair for pair in pairs if not any(key.startswith(f"{pair[0]}.") for key in keys)]
    expected = OmegaConf.create()
    for key, value in pairs:
        OmegaConf.update(expected, key, value, merge=False)
    texts = [f"+vars.{key}={json.dumps(value).replace('Infinity', 'inf')}" for key, value in pairs]
    assert variables(empty, *texts) == OmegaConf.to_container(expected)


@for_all(awkward | st.just("\\\n"), examples=150)
def test_any_text_can_be_given_in_quotes(empty, text):
    assert variables(empty, quoted(f"+vars.a={text}")) == {"a": text}


@for_all(st.lists(awkward, min_size=2, max_size=3), examples=40)
def test_a_sweep_hands_on_each_text_as_it_is(empty, texts):
    write("exp.yaml", "{}")
    space = Space.of("exp.yaml", ["+vars.a=" + ",".join(quoted(f"={t}")[1:] for t in texts)])
    assert [variables(empty, *point)["a"] for point in space.grid()] == texts


def test_a_sweep_does_not_take_values_for_one_text_because_of_an_accent(empty):
    write("exp.yaml", "{}")
    with pytest.raises(regkit.UserError, match="one value or several") as caught:
        Space.of("exp.yaml", ["seed=0,1", "+vars.a=été,hiver"])
    several, one = (shlex.split(line)[-1] for line in str(caught.value).splitlines()[1:])
    points = Space.of("exp.yaml", [several]).grid()
    assert [variables(empty, *point)["a"] for point in points] == ["été", "hiver"]
    assert variables(empty, one) == {"a": "été,hiver"}


@for_all(
    st.sampled_from(["", "", "+", "++", "~"]),
    st.sampled_from(PLACES),
    awkward | st.sampled_from(["", "{a:1}", "[[]]", "???", "${model}"]),
    examples=80,
)
def test_any_override_gives_a_config_that_can_be_saved_or_a_message(project, mark, key, value):
    try:
        config = check(f"{mark}{key}={value}")
    except regkit.ConfigError as error:
        assert all(problem.message for problem in error.problems)
    else:
        Path("saved.yaml").write_text(to_yaml(config), encoding="utf-8")
        assert check(source="saved.yaml") == config


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("trainer.max_time=" + "9" * 30 + "d", "too large"),
        ("seed=" + "9" * 5000, "cannot read"),
        ("plugins=" + "x" * 300, "No module named"),
        ("name=caf\udce9", "not UTF-8"),
    ],
    ids=range(4),
)
def test_values_that_python_itself_would_refuse(project, override, words):
    assert words in "".join(mistakes(override).values())


def test_a_tilde_that_is_nobodys_home_is_part_of_the_name(project):
    config = check("data.train.fetched=~$data.csv", "name=" + "x" * 5000)
    assert config["data"]["train"]["fetched"] == str(project / "~$data.csv")


TEXTS = awkward | st.sampled_from([*PIECES, "<<", "1:00", "010", "1_0", ".5", "2024-01-31", ""])
DATA = st.recursive(
    SCALARS | TEXTS, lambda d: st.lists(d) | st.dictionaries(TEXTS, d), max_leaves=6
)


@for_all(st.dictionaries(TEXTS, DATA, max_size=3), examples=60)
def test_what_is_saved_reads_back_the_same(data):
    Path("saved.yaml").write_text(to_yaml(data), encoding="utf-8")
    tree = read_yaml(Path("saved.yaml"))
    assert (repr(tree.data), tree.problems) == (repr(data), [])
