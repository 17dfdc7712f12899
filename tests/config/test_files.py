import os
from pathlib import Path

import pytest
from support import check, cli, mistakes, write

import regkit

pytestmark = pytest.mark.usefixtures("project")

VARIANTS = {
    "bom": lambda text: b"\xef\xbb\xbf" + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "decimal": lambda text: text.replace("1e-2", "0.01").encode(),
    "capital exponent": lambda text: text.replace("1e-2", "1.E-2").encode(),
    "underscores": lambda text: text.replace("steps: 20", "steps: 2_0").encode(),
    "camel case": lambda text: text.replace("tiny-net", "TinyNet").encode(),
    "spaces": lambda text: text.replace("tiny-net", "Tiny net").replace("adamw", "Adam_W").encode(),
    "alias": lambda text: text.replace("tiny-net", "tiny").encode(),
    "document marks": lambda text: f"---\n{text}...\n".encode(),
    "merge key": lambda text: text.replace("  steps: 20", "  <<: {steps: 20, threads: 9}").encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_files_as_people_save_them(variant):
    expected = check()
    Path("exp.yml").write_bytes(VARIANTS[variant](Path("exp.yaml").read_text()))
    assert check(source="exp.yml") == expected


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("  steps: 20", "\tsteps: 20", 11, "use spaces"),
        ("task: classification", "task:\xa0classification", 8, "no-break space"),
        ("  device: cpu", "\xa0\xa0device: cpu", 15, "no-break space"),
        ("lr: 1e-2", "lr:\xa01e-2", 8, "no-break space"),
        ("task: classification", "name: \u201cmy run\u201d", 7, "curly quotes"),
        ("task: classification", 'name: "C:\\data"', 7, "use single quotes"),
        ("task: classification", 'name: "C:\\Users"', 7, "use single quotes"),
        ("plugins:", "```yaml\nplugins:", 1, "Markdown's fence"),
        (
            "task: classification",
            "task: \uff43\uff41\uff55\uff53\uff41\uff4c",
            7,
            "mean 'causal-lm'",
        ),
        ("  threads: 1", "  steps: 5", 13, "duplicate of the one on line 11"),
        ("  threads: 1", "     threads: 1", 13, "Check the indent"),
        ("  threads: 1", " threads: 1", 13, "Check the indent"),
        ("  threads: 1", "  max_time: 1:00:00", 13, "as the number 3600"),
        ("steps: 20", "steps: 020", 11, "octal"),
        ("lr: 1e-2", "lr: ${vars.lr}", 8, "needs quotes"),
        ("task: classification", "task: !!python/name:os.system x", 7, "not supported"),
        ("task: classification", "task: ${oops", 7, "not a valid interpolation"),
    ],
)
def test_broken_yaml_is_refused_with_its_line(old, new, line, words):
    write("exp.yaml", Path("exp.yaml").read_text().replace(old, new))
    (text,) = mistakes().values()
    assert f"exp.yaml:{line}" in text
    assert words in text


def test_a_list_is_no_config():
    write("exp.yaml", "- a list")
    assert "is a mapping" in mistakes()[""]


def test_non_ascii_under_a_c_locale():
    write("données/é.txt", "çà et là, " * 40)
    write(
        "données/exp.yaml",
        """
        name: été  # naïve
        data: {train: {_name_: text, path: é.txt, context: 4}}
        model: {_name_: gpt, vocab_size: {_from_: data.train.vocab_size}, layers: 1, width: 8}
        task: causal-lm
        hooks: {generate: {tokens: 3}}
        trainer: {steps: 1}
        """,
    )
    strict = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    output = cli("run", "données/exp.yaml", "hooks.generate.prompts=['çà']", env=strict)
    assert "| çà" in output
    assert regkit.Run(next(Path("runs/été").iterdir())).config["name"] == "été"


@pytest.mark.parametrize("name", ["a=b/c.txt", "my data/x (1).txt", "run[3]/é.txt", "lr=0.1 {x}.t"])
def test_an_override_can_be_any_path(name, project):
    assert check(f"data.train.fetched={name}")["data"]["train"]["fetched"] == str(project / name)


@pytest.mark.parametrize("name", ["[old] a/b.txt", "a,b.txt", 'it\'s "x", y\\'])
def test_an_ambiguous_override_shows_the_corrected_one(name, project):
    import shlex

    try:
        config = check(f"data.train.fetched={name}")
    except regkit.ConfigError as error:
        config = check(*shlex.split(str(error).partition("write: ")[2]))
    assert config["data"]["train"]["fetched"] == str(project / name)


def test_paths_are_relative_to_where_they_were_written(project, monkeypatch):
    text = Path("exp.yaml").read_text()
    write(
        "exp.yaml",
        text.replace("train: rows", "train: {_name_: rows, fetched: '${vars.p}/f'}")
        + "vars: {p: x}",
    )
    at_home = check()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    monkeypatch.setenv("HOME", "/home/someone")

    def path(*overrides):
        return check(*overrides, source="../exp.yaml")["data"]["train"]["fetched"]

    assert check(source="../exp.yaml") == at_home
    assert path() == str(project / "x/f")
    assert path("vars.p=y") == str(project / "elsewhere/y/f")
    assert path("vars.p=~/z") == "/home/someone/z/f"


def test_experiments_are_found_by_name():
    write("experiments/mine.yml", "job: builtins:globals")
    write("experiments/quickstart.yaml", "job: builtins:globals\nseed: 5")
    assert check(source="mine")["name"] == "mine"
    assert check(source="quickstart")["seed"] == 5
    with pytest.raises(regkit.UserError, match="Did you mean 'distill'"):
        check(source="distil")
