"""Runs every fenced example of the README and the docs, in a folder that has what they name."""

import contextlib
import io
import re
import shlex
import shutil
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest
import study_support
import yaml
from PIL import Image
from support import ROOT, add_parts, check, cli, spawn_script, torchrun, train, write

import regkit

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# These need a cluster, a device or a large download, so they are checked and not run.
NEEDS_MORE = re.compile(
    r"launcher=(elastic|xla|slurm(?!.*--dry-run))|device=xla|processes=(8|auto)|--multi_gpu"
    r"|image_finetune|microsoft/|distilbert/|google-t5/|chat_finetune|run dpo"
)
# What a fragment of YAML is a part of, by its first key.
PLACES = {
    "transform": {"_name_": "image-folder", "root": "photos/train"},
    "tokenizer": {"_name_": "tokenized-text", "path": "train.csv"},
}


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    text: str

    @property
    def file(self):
        named = re.match(r"# (\w+\.(?:py|yaml))\n", self.text)
        return named and named[1]


def blocks(page):
    text = page.read_text()
    for found in re.finditer(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        yield Block(page, text.count("\n", 0, found.start()) + 1, found[1], found[2])


# test_tutorial.py follows the tutorial, whose examples build on each other.
ALL = [b for page in PAGES if page.stem != "tutorial" for b in blocks(page) if b.language]
# torchvision does not import beside pip's CPU build of torch, so tests/ecosystem runs these.
NEED_TORCHVISION = [block for block in ALL if "torchvision." in block.text]
EXAMPLES = [block for block in ALL if block not in NEED_TORCHVISION]


def make_what_it_names(text):
    if ".csv" in text:
        rows = [f"{n / 7:.2f},{n * n % 11},{n + 0.5},{'abc'[n % 3]},{n}" for n in range(120)]
        for name in ("flowers", "houses", "train", "test", "reviews"):
            lines = ["length,width,price,species,id", *(rows[60:] if name == "test" else rows[:60])]
            has_ids = name not in ("flowers", "houses")
            write(f"{name}.csv", "\n".join(e if has_ids else e.rpartition(",")[0] for e in lines))
    for name in re.findall(r"(?<=path[=:])\s?(\w+\.jsonl)", text):
        write(name, "")  # for an example that is only checked
    if "shards/" in text:
        write("shards/0.bin", "ab" * 999)
    for number in range(8) if "photos" in text else ():
        split = ["train", "val"][number % 2] if "photos/" in text else ""
        path = Path("photos", split, "ab"[number // 4], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12, 10), (30 * number, 0, 0)).save(path)
    if "RUN" in text:
        stopped = train("trainer.max_time=0.001s", out="RUN").config_file
        stopped.write_text(stopped.read_text().replace("0.001s", "null"))
    if "regkit runs" in text:
        train("trainer.steps=150", "trainer.eval_every=50", out="runs/first")
    for name in re.findall(r'(?<=Run\(")out|runs/(?:a|b|base)\b', text):
        train(out=name)


def run_shell(block):
    for line in block.text.replace("\\\n", " ").splitlines():
        line = re.sub(r" \[[A-Z-][^]]*\]|\.\.\.| > \S+", "", line)  # synopses, and a redirection
        line = line.replace("--trials 20", "--trials 4")
        program, *words = shlex.split(line, comments=True)
        if program == "make":  # which would run this very test
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        elif NEEDS_MORE.search(line):
            check_only(words[words.index("run") + 1 :])
        elif program == "torchrun":
            assert "Finished" in torchrun(int(words[0].partition("=")[2]), *words[1:])
        elif words[0] == "attach":
            assert "Nothing is running" in cli(*words, expect=2)
        else:
            assert program == "regkit"
            check_output(words, cli(*words))


# What each command has to print, or the file that it has to write.
SHOWS = {
    "check": r"(?s)^name: exp\n.*\ntrainer:\n",
    "describe": r"Arguments \(name, default, type\)|It needs: step",
    "diff": "The results are the same",
    "fork": "Forked from",
    "list": "tiny-net|tokenized-text",
    "log": r"RUN: \d+ rows",
    "predict": "Predicting data.val",
    "replay": "Step 3 ran without a failure",
    "report": r"Wrote report.html: 1 run",
    "resume": r"Resuming from step \d+",
    "run": r"Finished at step \d+|#SBATCH --time",
    "runs": r"runs/first|val/accuracy",
    "schema": r'^\{\s*"\$schema"',
    "sweep": r"Usage: regkit sweep|\n\d+ .* finished ",
    "verify": r"same +one run against its repeat",
}


def check_output(words, output):
    assert re.search(SHOWS[words[0]], output), output
    if words[0] in ("run", "resume", "fork") and "--dry-run" not in words:
        (record,) = regkit.load_runs(re.search(r"Run folder: (.*)", output)[1])
        assert record["status"] == "finished"
        for key, text in (word.split("=", 1) for word in words if "=" in word):
            if type(given := yaml.safe_load(text)) in (int, float):
                assert record[f"config.{key}"] == given


def check_only(words):
    try:
        check(*words[1:], source=words[0])
    except regkit.ConfigError as error:
        assert all("[xla]" in str(problem) for problem in error.problems), error


def base_config():
    return yaml.safe_load(Path("exp.yaml").read_text())


def check_study(text, stages):
    """These have dozens of points and thousands of steps, so they are planned and not run."""
    study_support.write_project()
    study_support.edit("exp.yaml", "steps: 9", "steps: 10000")
    for name in set(re.findall(r"\w+\.yaml", text)):
        shutil.copy("exp.yaml", name)
    write("paper.yaml", text)
    planned = re.findall(r"^(\w+): \d+ (?:new|waiting)", study_support.study("--dry-run"), re.M)
    assert planned == list(stages)


def run_yaml(block):
    fragment, config = yaml.safe_load(block.text), base_config()
    if "stages" in fragment:
        check_study(block.text, fragment["stages"])
        return
    if place := PLACES.get(next(iter(fragment))):
        make_what_it_names(str(place))
        fragment = {"data": {"train": place | fragment}}
    if "image-folder" in str(fragment):
        fragment["model"] = {"_name_": "mlp", "inputs": 3 * 224 * 224, "hidden": [], "outputs": 2}
    if "batch_tokens" in block.text:
        add_parts("Rows.lengths = property(lambda self: [50] * len(self))")
    write("example.yaml", yaml.safe_dump(config | fragment))
    if NEEDS_MORE.search(block.text):
        check_only(["example.yaml"])
    else:
        assert regkit.run("example.yaml").status == "finished"


def run_python(block):
    if job := re.search(r"@regkit.Job.register\ndef (\w+)", block.text):
        add_parts(block.text)
        assert train(f"job={job[1]}").metrics == train().metrics
    elif hook := re.search(r"@regkit.Hook.register\nclass (\w+)", block.text):
        add_parts(block.text)
        if "regkit.Goal" in block.text:
            assert [train(f"hooks.{hook[1]}.target={n}").step for n in (0, 100)] == [6, 3]
        else:
            assert train(f"hooks.{hook[1]}=true").summary["val/size"] > 0
    elif "regkit.files.download" in block.text:
        add_parts(block.text)
        file = write("served.csv", "a,b,c,d,label\n" + "1,2,3,4,0\n4,3,2,1,2\n" * 24).resolve()
        source = f"url:'{file.as_uri()}',sha256:'{regkit.files.checksum_of(file)}'"
        keys = f"data.train={{_name_:measurements,{source}}}", "model.classes=3", "data.val=null"
        first = train(*keys)
        file.unlink()
        assert train(*keys).metrics == first.metrics != []
    elif task := re.search(r"@regkit.Task.register\nclass (\w+)", block.text):
        add_parts(block.text)
        assert train(f"task={task[1]}").summary == pytest.approx(train().summary)
    elif launcher := re.search(r"@regkit.Launcher.register\nclass (\w+)", block.text):
        add_parts(block.text)
        assert train(f"launcher={launcher[1]}").read_record()["attempts"][0]["processes"] == 2
    elif "@hydra.main" in block.text:
        Path("conf").mkdir()
        shutil.copy("exp.yaml", "conf/config.yaml")
        write("app.py", f"import hydra\nimport regkit\n{block.text}\nmain()\n")
        assert re.search(r"step (\d+)/\1 ", spawn_script("app.py").finish())
    else:
        check_script(block)


def check_script(block):
    names = {"__name__": "example"}
    with regkit.debug.install_builtins(), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(block.text, block.page, "exec"), names)
    if promised := re.search(r"^print\(.*\)  # ([\d.]+)$", block.text, re.MULTILINE):
        assert float(printed.getvalue()) == pytest.approx(float(promised[1]), abs=0.005)
    elif "run" in names:
        assert names["run"].status == "finished" and names["run"].summary["train/loss"] > 0
    elif "columns" in names:
        assert len(names["columns"]["prediction"]) == 5
    elif part := re.search(r"@regkit.(\w+).register.*\n\w+ (\w+)", block.text):
        assert getattr(regkit, part[1]).get_value_from_registry(part[2]) is names[part[2]]
    else:
        assert names["seconds"] >= 0


def run_toml(block):
    assert list(tomllib.loads(block.text)["project"]["entry-points"]) == ["regkit.plugins"]


@pytest.mark.parametrize("block", EXAMPLES, ids=lambda block: f"{block.page.stem}-{block.line}")
def test_example(block, project):
    run_example(block)


def run_example(block):
    write("parts.py", Path("parts.py").read_text().replace(".body", ".blocks"))
    trainer = {"steps": 6, "batch_size": 48, "eval_every": 3, "log_every": 2}
    write("exp.yaml", yaml.safe_dump(base_config() | {"trainer": trainer}))
    for earlier in blocks(block.page):
        if earlier.file and earlier.line <= block.line:
            write(earlier.file, earlier.text)
    make_what_it_names(block.text)
    if not block.file:
        globals()[f"run_{block.language.replace('sh', 'shell')}"](block)
    elif block.language == "python":
        spawn_script(block.file).finish()
    else:
        assert regkit.run(block.file).status == "finished"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    link = f"({page.relative_to(ROOT)})"
    assert page.name == "README.md" or link in (ROOT / "README.md").read_text()


def test_the_manual_stays_short():
    texts = [page.read_text() for page in ROOT.glob("docs/*.md")]
    assert sum(len(text.split()) for text in texts if "`make docs`" not in text[:30]) <= 28_000


def test_the_reference_is_current(tmp_path):
    spawn_script(ROOT / "docs/generate.py", tmp_path).finish()
    written = {page.name: page.read_text() for page in tmp_path.glob("*.md")}
    assert len(written) == 4
    assert {name: (ROOT / "docs" / name).read_text() for name in written} == written, "make docs"
