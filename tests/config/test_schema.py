"""The JSON Schema, held to the check: it admits what that takes, and refuses plain mistakes."""

import json
import re

import jsonschema
import pytest
from support import ROOT, add_parts, check, mistakes

from regkit.cli.checking import schema_text
from regkit.config.yaml_files import read_yaml

pytestmark = pytest.mark.usefixtures("project")


def errors(schema, config):
    return [each.json_path for each in jsonschema.Draft7Validator(schema).iter_errors(config)]


def test_shipped_files_and_those_of_the_docs_are_valid(project):
    files = [*ROOT.glob("experiments/*.yaml"), *ROOT.glob("starter/*.yaml")]
    for file in files:
        assert errors(json.loads(schema_text(str(file))), read_yaml(file).data) == [], file
    studies = json.loads(schema_text(None, study=True))
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/studies.md").read_text(), re.DOTALL)
    for text in (each for each in blocks if "stages:" in each):
        (file := project / "paper.yaml").write_text(text)
        assert errors(studies, read_yaml(file).data) == [], text


def test_it_agrees_with_the_check(project):
    add_parts("""
        import enum
        from datetime import timedelta
        from typing import Literal

        class Colour(enum.Enum):
            RED = 1

        @regkit.Hook.register
        class Varied:
            def __init__(
                self, rate: float = None, side: Literal["a", "b"] = "a",
                colour: Colour = Colour.RED,
                wait: timedelta | None = None, sizes: tuple[int, ...] = (), anything=3,
                inner: regkit.Transform | None = None, limit: float = float("inf"),
            ): ...

            def on_metrics(self, step, metrics): ...
    """)
    schema, base = json.loads(schema_text("exp.yaml")), (project / "exp.yaml").read_text()
    jsonschema.Draft7Validator.check_schema(schema)
    assert errors(schema, check("hooks.varied={limit:1}")) == []
    valid = [
        "hooks: {varied: {rate: null, colour: RED, wait: 5m, sizes: [1, '${trainer.steps}']}}",
        "hooks: {mine: {_name_: Varied, anything: {a: [1]}, inner: {_name_: FLIP, p: 1}}}",
        "hooks: [ema, {_name_: varied, rate: {_from_: data.train.num_classes}}]",
        "init: [normal, {_name_: constant, value: 0}]",
        "profiler: [memory, throughput]",
        "launcher: {processes: 2}",
        "launcher:",
        "hooks:",
        "hooks: ema",
        "hooks: {varied: {limit: inf, optional: 1}}",
    ]
    wrong = [
        "hooks: {varied: {side: c}}",
        "hooks: {varied: {sizes: [a]}}",
        "hooks: {mine: {_name_: varied, rat: 1}}",
        "hooks: {varied: {inner: {_name_: flip, q: 1}}}",
        "launcher: {_name_: local, processes: 0}",
        "init: nrmal",
        "sed: 1",
    ]
    for line in (*valid, *wrong):
        (file := project / "other.yaml").write_text(f"{base}{line}\n")
        assert bool(errors(schema, read_yaml(file).data)) == (line in wrong), line
        assert (mistakes if line in wrong else check)(source="other.yaml"), line
