"""A new project in yaml-language-server, which is what VS Code's YAML extension runs."""

import itertools
import json
import subprocess
from pathlib import Path

import pytest
from support import REGKIT, ROOT, add_parts, cli


class Editor:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.server = subprocess.Popen(["yaml-language-server", "--stdio"], **pipes)
        self.numbers = itertools.count()
        capabilities = {"workspace": {"configuration": True}}
        # Without the stores, it asks no host.
        self.settings = {"schemaStore": {"enable": False}, "kubernetesCRDStore": {"enable": False}}
        self.settings |= {"validate": True, "completion": True, "hover": True}
        self.ask("initialize", rootUri=Path.cwd().as_uri(), capabilities=capabilities)
        self.send(method="initialized", params={})

    def send(self, **message):
        body = json.dumps({"jsonrpc": "2.0"} | message).encode()
        self.server.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.server.stdin.flush()

    def messages(self):
        while True:
            length = int(self.server.stdout.readline().split()[1])
            self.server.stdout.readline()
            message = json.loads(self.server.stdout.read(length))
            if "method" in message and "id" in message:
                asked = message.get("params", {}).get("items", ())
                found = [self.settings if each["section"] == "yaml" else {} for each in asked]
                self.send(id=message["id"], result=found)
            else:
                yield message

    def ask(self, method, **params):
        self.send(id=(number := next(self.numbers)), method=method, params=params)
        return next(each for each in self.messages() if each.get("id") == number)["result"]

    def open(self, text):
        """Return the line and the text of each mistake."""
        self.uri = Path(f"{next(self.numbers)}.yaml").resolve().as_uri()
        document = {"uri": self.uri, "languageId": "yaml", "version": 1, "text": text}
        self.send(method="textDocument/didOpen", params={"textDocument": document})
        answers = (each.get("params", {}) for each in self.messages())
        found = next(each for each in answers if each.get("uri") == self.uri)["diagnostics"]
        lines = text.splitlines()
        return [(lines[each["range"]["start"]["line"]].strip(), each["message"]) for each in found]

    def at_cursor(self, method, text):
        before, _, after = f"{HEAD}{text}".partition("|")
        self.open(before + after)
        place = {"line": before.count("\n"), "character": len(before.rpartition("\n")[2])}
        return self.ask(f"textDocument/{method}", textDocument={"uri": self.uri}, position=place)

    def completions(self, text):
        return {each["label"]: each for each in self.at_cursor("completion", text)["items"]}


HEAD = "# yaml-language-server: $schema=exp.schema.json\n"


@pytest.fixture
def editor(monkeypatch):
    cli("new", "fresh")
    monkeypatch.chdir("fresh")
    made = Editor()
    yield made
    made.server.kill()


def test_it_completes_the_projects_own_parts(editor):
    for text in ("model: |", "model:\n  _name_: |"):
        assert {"small-net", "gpt"} <= editor.completions(text).keys(), text
    arguments = editor.completions("model:\n  _name_: small-net\n  |")
    assert {"width", "classes", "_init_"} <= arguments.keys()
    assert not {"layers", "_recursive_"} & arguments.keys()
    assert "64" in editor.completions("model:\n  _name_: small-net\n  width: |")
    assert {"weight-norm", "ema"} <= editor.completions("hooks:\n  |").keys()
    assert "decay" in editor.completions("hooks:\n  ema:\n    |")
    assert "interleaved spirals" in str(editor.completions("data:\n  train: |")["spirals"])
    assert "over all processes" in str(editor.at_cursor("hover", "trainer:\n  batch_s|ize: 3"))


def test_it_marks_mistakes_and_nothing_else(editor):
    experiment, study = Path("exp.yaml").read_text(), Path("paper.yaml").read_text()
    assert editor.open(experiment) == editor.open(study) == []
    for text, old, new in (
        (experiment, "width", "widht"),
        (experiment, "small-net", "smal-net"),
        (experiment, "log_every", "log_evry"),
        (experiment, "steps: 400", "steps: many"),
        (experiment, "nan-guard: true", "nan-guard: {evry: 2}"),
        (experiment, "size: 2000", "sise: 2000"),
        (study, "after:", "afterr:"),
    ):
        found = editor.open(text.replace(old, new))
        assert found and all(new in line for line, _ in found), (new, found)
    assert "widht" in editor.open(experiment.replace("width", "widht"))[0][1]
    for file in sorted((ROOT / "experiments").glob("*.yaml")):
        if "plugins" not in (text := file.read_text()) and "stages" not in text:
            assert editor.open(HEAD + text) == [], file


def test_the_command_in_the_files_comment_adds_a_new_argument(editor):
    add_parts("""
        print("loading")

        class Plain(nn.Linear):
            def __init__(self, depth: int = 2): ...
    """)
    text = f"{HEAD}plugins: [parts.py]\nmodel: {{_name_: 'parts.py:Plain', dept: 3}}\n"
    Path("exp.yaml").write_text(text)
    printed = subprocess.run([*REGKIT, "schema", "exp.yaml"], capture_output=True, check=True)
    Path("exp.schema.json").write_bytes(printed.stdout)
    assert "dept" in editor.open(text)[0][1]
    assert editor.open(text.replace("dept", "depth")) == []
