"""Nothing that may be secret reaches a file, and a variable that has changed is noticed."""

import functools
import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
import yaml
from omegaconf import OmegaConf
from support import (
    add_parts,
    assert_same_run,
    check,
    cli,
    resume,
    spawn,
    torchrun,
    train,
    write,
)

import regkit
from regkit.config import secrets
from regkit.launchers.slurm import without_secrets
from regkit.lifecycle import start

SECRET = "made/up+s3cr3t é"
LOGIN = "data.train={_name_:remote,login:'${oc.env:LOGIN}'}"
STOP = "hooks.fault.at={9:SIGTERM}"


@pytest.fixture(autouse=True)
def _parts(project, monkeypatch):
    monkeypatch.setattr(secrets, "_read_by_config", set())
    add_parts(
        """
        @regkit.Dataset.register
        class Remote(Rows):
            def __init__(self, login: str, fail: bool = False, cache: Path | None = None):
                super().__init__()
                from urllib.parse import quote
                Path("logins").open("a").write(login.encode().hex() + "\\n")
                print("Connecting as", login)
                os.system(f"echo from a child: '{login}' >&2")
                if fail:
                    raise ValueError(f"401 for {quote(login, safe='')} as {login!a}")
        """
    )
    yield
    forget_urls()


def forget_urls():
    for name in [each for each in os.environ if each.startswith(secrets.URL_VARIABLE)]:
        del os.environ[name]


def files_with(text, *roots):
    files = [f for root in map(Path, roots) for f in (root, *root.rglob("*")) if f.is_file()]
    assert files
    return [str(file) for file in files if text.encode() in file.read_bytes()]


def logins():
    return {bytes.fromhex(line).decode() for line in Path("logins").read_text().split()}


@pytest.mark.parametrize(
    ("name", "value", "text", "saved"),
    [
        ("PGPASSWORD", "123456", "${oc.env:PGPASSWORD}", None),
        ("DB_PASS", ".", "${oc.env:DB_PASS}", None),
        ("DBPASS", "123456", "${oc.env:DBPASS}", None),
        ("LOGIN", "hunter2", "${oc.env:LOGIN}", None),
        ("LOGIN", "x", "${oc.env:LOGIN,null}", None),
        ("LOGIN", "x", "${oc.env:LOGIN,${seed}}", "${oc.env:LOGIN,'0'}"),
        ("LOGIN", "x", "${seed}-${oc.env:LOGIN}", "0-${oc.env:LOGIN}"),
        ("LOGIN", "[a,b]", "${oc.decode:${oc.env:LOGIN}}", None),
        ("SIZES", "[1,2]", "${oc.decode:${oc.env:SIZES}}", [1, 2]),
        ("RATE", "1e-3", "${oc.env:RATE}", "1e-3"),
        ("MAX_TOKENS", "true", "${oc.env:MAX_TOKENS}", "true"),
        ("DATA", "/tmp", "${oc.env:DATA}/new", "/tmp/new"),
        ("WHO", "tmp", "/${oc.env:WHO}", "/tmp"),
        ("OTHER", "x", "${oc.env:UNSET,usual}", "usual"),
        ("HF_TOKEN", "hf_madeup", "Bearer hf_madeup", "Bearer ${oc.env:HF_TOKEN}"),
        ("OTHER", "x", "https://a.invalid/b?download=true", None),
        ("OTHER", "x", "ssh://git@a.invalid/part-?.tar", None),
    ],
)
def test_what_is_stored(monkeypatch, name, value, text, saved):
    monkeypatch.setenv(name, value)
    config = yaml.safe_load(Path("exp.yaml").read_text()) | {"seed": 0, "vars": {"x": text}}
    assert check(source=config)["vars"]["x"] == (saved or text)
    inner = OmegaConf.create({"seed": 0, "inner": config}).inner
    assert check(source=inner)["vars"]["x"] == (saved or text)


def test_a_copy_of_a_node_and_a_parts_name_are_still_frozen(monkeypatch):
    monkeypatch.setenv("LOGIN", "hunter2")
    monkeypatch.setenv("OPTIMIZER", "sgd")
    cache = "+data.train.cache=new/${oc.env:LOGIN}"
    config = check(LOGIN, cache, "data.val=${data.train}", "optimizer._name_=${oc.env:OPTIMIZER}")
    assert config["data"]["val"] == config["data"]["train"]
    assert config["data"]["val"]["cache"] == f"{Path.cwd()}/new/${{oc.env:LOGIN}}"
    assert config["optimizer"]["_name_"] == "sgd"
    assert "hunter2" not in str(config)


@pytest.mark.parametrize("space", [[], ["+data.train.cache=null", "--trials", "2", "--no-prune"]])
@pytest.mark.parametrize("name", ["LOGIN", "MY_TOKEN"])
def test_a_sweep_and_its_report_hold_no_spelling_of_it(name, space):
    keys = LOGIN.replace("LOGIN", name), "data.train.fail=true"
    command = "sweep", "exp.yaml", *keys, "seed=0,1", *space, "--out", "sweep"
    spawn(*command, variables={name: SECRET}).finish(1)
    cli("report", "sweep", "--out", "report.html")
    assert logins() == {SECRET}
    assert files_with("s3cr3t", "sweep", "report.html") == []
    printed = Path("sweep/1/logs/output.log").read_text()
    assert f"Connecting as ${{oc.env:{name}}}\nfrom a child: ${{oc.env:{name}}}\n" in printed
    assert f"401 for ${{oc.env:{name}}} as" in printed


def test_a_secret_on_the_command_line_reaches_the_ranks_and_not_wandb(monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("HF_TOKEN", "hf_madeup")
    quiet = "{x_disable_stats:true,x_disable_machine_info:true}"
    logger = f"loggers.wandb={{mode:offline,system_metrics:true,settings:{quiet}}}"
    url = "postgres://me:pa55word@db.invalid/x?key=hf_madeup"
    torchrun(
        2,
        "-m",
        "regkit",
        "run",
        "exp.yaml",
        f"data.train={{_name_:remote,login:'{url}'}}",
        logger,
        "--out",
        "r",
    )
    assert logins() == {url}
    assert files_with("hf_madeup", "r") + files_with("pa55word", "r") == []


def test_a_resume_asks_for_an_override_when_a_variable_has_changed(monkeypatch):
    monkeypatch.setenv("LOGIN", "first-login")
    keys = "+vars.login=${oc.env:LOGIN}", "data.train={_name_:remote,login:'${vars.login}'}"
    run, twin = train(*keys, STOP, out="run"), train(*keys)
    assert len(run.config["_environment_"]["LOGIN"]) == 4
    monkeypatch.setenv("LOGIN", "second-login")
    for again in (resume, lambda _: start.fork(run.dir, (), None, Path("fork"))):
        with pytest.raises(regkit.UserError, match=r"(?s)1 mistake.*\$LOGIN has changed") as caught:
            again(run)
    with pytest.raises(regkit.UserError, match=r"different experiment:\n.*another \$LOGIN"):
        train(*keys, STOP, out="run")
    worker = subprocess.run(run.command, capture_output=True, text=True)
    assert (worker.returncode, logins()) == (2, {"first-login"})
    assert_same_run(resume(run, str(caught.value).rpartition("override ")[2].strip("'")), twin)
    assert logins() == {"first-login", "second-login"}
    assert files_with("-login", "run") == []
    assert len({each["config._environment_.LOGIN"] for each in regkit.load_runs(".")}) == 2


@pytest.mark.parametrize("keys", [[LOGIN.replace("LOGIN", "MY_TOKEN")], ["name=${oc.env:MY_HOST}"]])
def test_a_secret_or_a_label_may_change(monkeypatch, keys):
    for name in ("MY_TOKEN", "MY_HOST"):
        monkeypatch.setenv(name, "first-value")
    run = train(*keys, STOP, out="run")
    for name in ("MY_TOKEN", "MY_HOST"):
        monkeypatch.setenv(name, "second-value")
    assert resume(run).status == "finished"


def test_a_run_that_stored_the_value_is_still_the_same_experiment(monkeypatch):
    run = train("data.train={_name_:remote,login:first-login}", STOP, out="run")
    monkeypatch.setenv("LOGIN", "first-login")
    assert train(LOGIN, STOP, out=run.dir).status == "finished"


def test_a_setting_from_a_variable_is_read_where_regkit_needs_it(monkeypatch):
    monkeypatch.setenv("WHICH", "best")
    keys = "trainer.keep_best_mode=max", "data.test=rows"
    for name, value in {"a": "${oc.env:WHICH}", "b": "best"}.items():
        run = train(*keys, f"trainer.test_on={value}")
        start.predict(run.dir, (), Path(f"{name}.csv"), None, None)
    assert Path("a.csv").read_text() == Path("b.csv").read_text()


def test_the_private_parts_of_a_url_are_not_stored():
    train(out="base")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=os.getcwd())
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/base/model.safetensors?token=madeup8"
        run = train(f"init={{_name_:pretrained,source:'{url}'}}", STOP, out="run")
        lora = train(f"init=[{{_name_:pretrained,source:'{url}'}},lora]", STOP)
        server.shutdown()
    forget_urls()
    assert resume(lora).status == "finished"  # from the cache
    assert resume(run).status == "finished"  # which has no use for the source
    login = "data.train={_name_:remote,login:'postgres://me:madeup8@db.invalid/x'}"
    other = train(login, STOP, out="other")
    forget_urls()
    with pytest.raises(regkit.UserError, match="Give the whole URL again"):
        resume(other)
    assert resume(other, login.replace("madeup8", "madeup9")).status == "finished"
    assert files_with("madeup", "run", "other") == []


@pytest.mark.parametrize("later", [None, "7"])
def test_a_variable_that_is_unset_or_a_number_now_has_changed_too(monkeypatch, later):
    monkeypatch.setenv("LOGIN", "first-login")
    run = train("data.train={_name_:remote,login:'${oc.env:LOGIN,usual}'}", STOP)
    monkeypatch.setenv("LOGIN", later) if later else monkeypatch.delenv("LOGIN")
    with pytest.raises(regkit.UserError, match="LOGIN has changed"):
        resume(run)


@pytest.mark.parametrize("size", ["${oc.env:SIZE}", "x${oc.env:SIZE}"])
def test_a_variable_that_selects_from_a_table_is_checked(monkeypatch, size):
    table = f"+vars={{size:'{size}',logins:{{s:one,l:two,xs:one,xl:two}}}}"
    keys = table, "data.train={_name_:remote,login:'${vars.logins.${vars.size}}'}"
    monkeypatch.setenv("SIZE", "s")
    train(*keys, out="run")
    monkeypatch.setenv("SIZE", "l")
    with pytest.raises(regkit.UserError, match="different experiment"):
        train(*keys, out="run")


def test_a_path_that_the_run_creates_is_no_change(monkeypatch):
    monkeypatch.setenv("CACHE", str(Path("made-later").resolve()))
    keys = "data.train={_name_:remote,login:me,cache:'${oc.env:CACHE}'}", STOP
    run = train(*keys, out="run")
    os.mkdir("made-later")
    assert train(*keys, "trainer.workers=1", out="run").status == "finished"
    assert "CACHE" in run.config["_environment_"]
    assert resume(run).status == "finished"
    fork = start.fork(run.dir, ["hooks.fault=false"], 16, Path("fork")).run
    assert_same_run(fork, run)


def test_the_advised_override_follows_a_path_that_is_absolute_now(monkeypatch):
    monkeypatch.setenv("CACHE", "relative")
    run = train("data.train={_name_:remote,login:me,cache:'${oc.env:CACHE}/x'}", STOP)
    monkeypatch.setenv("CACHE", "/elsewhere")
    with pytest.raises(regkit.UserError, match=r'cache="\$\{oc.env:CACHE\}/x"'):
        resume(run)


def test_advice_spells_out_a_folder_that_is_named_as_a_value(monkeypatch):
    monkeypatch.setenv("ACT", "sigmoid")
    check("+vars.act=${oc.env:ACT}")
    os.makedirs("runs/sigmoid")
    assert secrets.redact("sigmoid: resume runs/sigmoid.") == "${oc.env:ACT}: resume runs/sigmoid."


def test_text_that_equals_a_secret_does_not_follow_it(monkeypatch):
    monkeypatch.setenv("LABEL_KEY", "labels")
    run = train("data.train={_name_:remote,login:labels}", STOP, out="run")
    monkeypatch.setenv("LABEL_KEY", "coarse")
    with pytest.raises(regkit.UserError, match="LABEL_KEY has changed"):
        resume(run)
    with pytest.raises(regkit.UserError, match="different experiment"):
        train("data.train={_name_:remote,login:coarse}", STOP, out="run")


def test_state_and_values_from_the_data_hold_no_secret(monkeypatch):
    add_parts(
        """
        import logging

        @regkit.Dataset.register
        class WithLogin(Rows):
            def __init__(self, login: str):
                super().__init__()
                self.login = login

        @regkit.Hook.register
        class Session:
            def __init__(self, login: str, account: dict):
                self.login, self.header, self.password = login, None, account["password"]
                logging.getLogger("mine").warning(account)

            def before_update(self, step):
                self.header = self.header or f"Bearer {self.login} {step.number}"
                assert self.header == f"Bearer {self.login} 1"

            def state_dict(self):
                return {"header": self.header, "password": self.password}

            def load_state_dict(self, state):
                self.header = state["header"]
                assert state["password"] == self.password
        """
    )
    monkeypatch.setenv("LOGIN", SECRET)
    monkeypatch.setenv("ACCOUNT", '{"user": "bob", "password": "an0ther-s3cr3t"}')
    account = "account:'${oc.create:${oc.env:ACCOUNT}}'"
    hook = f"hooks.session={{login:{{_from_:data.train.login}},{account}}}"
    run = resume(train(LOGIN.replace("remote", "with-login"), hook, STOP, out="run"))
    assert run.status == "finished"
    assert files_with("'password': '${oc.env:ACCOUNT}'", "run") != []
    assert files_with("s3cr3t", "run") == []


@pytest.mark.parametrize(
    "url",
    [
        "https://a.invalid/my file.csv?sig=madeup",
        "mysql://bob:it's-madeup@a.invalid/x",
        "https://a.invalid/x?madeup",
        "nats://madeup@a.invalid",
        "s3://AKIA:12/madeup@bucket",
        "jdbc:sqlserver://a.invalid;password=madeup",
    ],
)
def test_each_form_of_url(url):
    saved = secrets.conceal(url)
    assert "madeup" not in saved + secrets.redact(f"cannot open {url} today")
    assert secrets.filled_in(saved) == url


def test_a_stored_url_outlives_a_change_and_an_unused_one_is_not_needed():
    login = "https://a.invalid/watch?v=abc123"
    run = train(f"data.train={{_name_:remote,login:'{login}'}}", f"+vars.x='{login}4'", STOP)
    config = run.config
    config["data"]["train"]["login"] = login  # as an earlier release has stored it
    run.config_file.write_text(yaml.safe_dump(config))
    for steps in (21, 22):
        forget_urls()
        assert resume(run, f"trainer.steps={steps}").step == steps


def test_a_search_that_lacks_a_url_draws_no_trial():
    login = "data.train={_name_:remote,login:'pg://me:madeup@a.invalid'}"
    cli("sweep", "exp.yaml", login, "optimizer.lr=interval(0.01,0.1)", "--trials=1", "--out", "s")
    assert "does not store" in cli("resume", "s", "--trials=2", expect=2)
    assert not Path("s/1").exists()


def test_a_url_may_mix_variables_and_typed_secrets(monkeypatch):
    monkeypatch.setenv("WHO", "me")
    url = "pg://${oc.env:WHO}:madeup1@a.invalid/b?u=${oc.env:WHO}&sig=madeup2&ssl=true"
    saved = check(f"+vars.url='{url}'")["vars"]["url"]
    assert "madeup" not in saved + secrets.redact(url)
    assert saved.endswith("&ssl=true")
    assert secrets.filled_in(saved) == secrets.filled_in(url)


@pytest.mark.parametrize(
    "spell", [str, repr, ascii, json.dumps, quote, quote_plus, lambda text: quote(quote(text, ""))]
)
def test_each_spelling_is_blanked(monkeypatch, spell):
    monkeypatch.setenv("MY_TOKEN", value := 'made/up "s3cr3t" é\\\'&')
    assert secrets.redact(f"<{spell(value)}>").replace("'", "").replace('"', "") == (
        "<${oc.env:MY_TOKEN}>"
    )


def test_pieces_and_urls_are_blanked(monkeypatch):
    monkeypatch.setenv("DATABASE", "postgres://me:p%40ssw0rd@db.invalid/x")
    monkeypatch.setenv("SSH_KEY", "-----BEGIN-----\nAAAAB3NzaC1yc2EAAAADAQAB\n-----END-----")
    monkeypatch.setenv("DB_PIN", "4711")
    monkeypatch.setenv("HOOK_SECRET", "https://a.invalid/services/T01/madeup")
    assert secrets.redact("with url: /services/T01/madeup") == "with url: ${oc.env:HOOK_SECRET}"
    check("+vars={a:'${oc.env:DATABASE}',b:'${oc.env:DB_PIN}'}")
    text = "p@ssw0rd AAAAB3NzaC1yc2EAAAADAQAB 4711 0.4711 https://u:a/b@c.invalid/d?e=f#g"
    assert secrets.redact(text) == (
        "${oc.env:DATABASE} ${oc.env:SSH_KEY} ${oc.env:DB_PIN} 0.4711 https://***@c.invalid/d?***#g"
    )


def test_captured_output_is_blanked_across_writes_and_up_to_a_kill():
    program = """
        import os, time
        from regkit.runtime.captured_output import redacted
        with redacted([]):
            os.write(1, b"a made-up-"), time.sleep(0.05), os.write(1, b"s3cr3t\\nlast words")
            os.kill(os.getpid(), 9)
    """
    command, variables = [sys.executable, write("p.py", program)], {"A_KEY": "made-up-s3cr3t"}
    done = subprocess.run(command, env=os.environ | variables, capture_output=True)
    assert done.stdout == b"a ${oc.env:A_KEY}\nlast words"


@pytest.mark.parametrize("line", ["echo @", 'echo "a @"', "echo 'a @' b", "echo \"'@'\""])
def test_a_set_up_line_does_what_it_did_without_holding_the_value(monkeypatch, line):
    monkeypatch.setenv("MY_TOKEN", "made-up")
    line = line.replace("@", "made-up")
    assert "made-up" not in (stored := without_secrets(line))
    assert subprocess.getoutput(stored) == subprocess.getoutput(line)
