import json
import os
import shutil
import signal
import threading
from pathlib import Path

import psutil
import pytest
import torch
from support import (
    add_parts,
    assert_gone,
    assert_same_run,
    assert_same_weights,
    cli,
    resume,
    spawn,
    train,
    wait_for,
    weights,
    write,
)

import regkit

HOLD = "hooks.hold=true"


@pytest.fixture(autouse=True)
def _hold(project):
    """The hook holds step N open while the file hold-N exists, and touches at-N."""
    add_parts("""
        from pathlib import Path

        @regkit.Hook.register
        class Hold:
            def before_update(self, step):
                while Path(f"hold-{step.number}").exists():
                    Path(f"at-{step.number}").touch()
                    time.sleep(0.01)
    """)


def held_at(step, *arguments):
    Path(f"hold-{step}").touch()
    process = spawn("run", "exp.yaml", HOLD, *arguments)
    wait_for(lambda: Path(f"at-{step}").exists() or process.poll() is not None)
    assert process.poll() is None, process.output
    return process


def let_go(step):
    Path(f"hold-{step}").unlink()


def kill(process):
    everything = psutil.Process(process.pid).children(recursive=True)
    os.kill(process.pid, signal.SIGKILL)
    assert_gone(everything)


def visible(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    names = {file.relative_to(folder).as_posix(): file for file in files}
    return {name: file.read_bytes() for name, file in names.items() if "/." not in f"/{name}"}


def in_place(store):
    return {name: each for name, each in store.objects().items() if not name.startswith(".mirror/")}


def test_a_mirror_ends_as_a_plain_copy_that_each_reader_takes(store):
    write("a/notes.txt", "mine")
    write("a/.env", "private")
    run = train(store.key, out="a")
    expected = visible("a")
    del expected["notes.txt"]
    assert in_place(store) == expected == store.files()
    listed = store.objects()[".mirror/manifest-1.json"].decode()
    assert all(name[14:] in listed for name in store.objects() if name.startswith(".mirror/files/"))
    everything = [*store.objects().values(), Path("a/.mirror.json").read_bytes()]
    assert not any(store.secret.encode() in content for content in everything)

    (local,), (mirrored,) = regkit.load_runs("a"), regkit.load_runs(f"s3://{store.bucket}")
    assert mirrored == local | {"run": store.url}
    assert f"{store.url}  finished  20/20" in cli("runs", store.url)
    cli("report", store.url, "a", "--out", "page.html")
    assert json.dumps(store.url) in Path("page.html").read_text().replace("\\/", "/")

    for checkpoint in ("final", 16):
        tuned = [
            train(f"init={{_name_:pretrained,source:'{source}',checkpoint:{checkpoint}}}", "seed=1")
            for source in (store.url, run.dir)
        ]
        assert_same_run(*tuned)
        ours, theirs = (each.read_record()["inherited"] | {"runs": []} for each in tuned)
        assert ours == theirs and ours["data_seed"] == 0
    assert store.url in tuned[0].config["init"]["source"]


def test_a_kill_in_mid_upload_resumes_on_an_empty_machine_to_the_same_bits(store):
    arrived, gate = threading.Event(), threading.Event()

    def hold_one_file(method, path):
        if method == "PUT" and path.endswith("step-00000012/state.safetensors"):
            arrived.set()
            return gate.wait(60)
        return False

    store.before = hold_one_file
    Path("hold-14").touch()
    process = held_at(6, store.key, "trainer.keep_last=1", "trainer.keep_best=null", "--out", "a")
    wait_for(lambda: store.steps() == [4])
    assert "running" in cli("runs", store.url)
    let_go(6)
    assert arrived.wait(60)
    wait_for(lambda: not Path("a/checkpoints/step-00000008").exists())
    kill(process)
    gate.set()
    store.before = lambda method, path: None
    (saved,) = store.steps()
    assert saved < 12
    let_go(14)
    shutil.rmtree("a")
    Path("parts.py").rename("gone.py")
    output = cli("resume", store.url, "--out", "b")
    assert f"Resuming from step {saved}" in output
    assert in_place(store) == visible("b")
    Path("gone.py").rename("parts.py")
    assert_same_run("b", train())


@pytest.mark.parametrize(
    "how",
    [(), ("launcher.processes=2", "trainer.checkpoint_format=sharded")],
    ids=["alone", "two ranks"],
)
def test_a_stop_waits_for_the_upload_and_the_same_command_goes_on_elsewhere(store, how):
    process = held_at(7, store.key, *how, "--out", "a")
    os.kill(process.pid, signal.SIGTERM)
    let_go(7)
    process.finish(128 + signal.SIGTERM)
    stopped = regkit.Run("a").step
    assert store.steps()[-1] == stopped < 20
    assert json.loads(store.files()["run.json"])["status"] == "stopped"
    assert f"Resuming from step {stopped}" in cli("run", "exp.yaml", HOLD, store.key, *how)
    cli("run", "exp.yaml", *how, "--out", "unbroken")
    (second,) = Path("runs/exp").iterdir()
    assert_same_run(second, "unbroken")

    before = store.objects()
    with pytest.raises(regkit.UserError, match="gone on elsewhere"):
        resume("a")
    assert store.objects() == before
    assert regkit.Run("a").status == "stopped"


def test_an_outage_holds_up_no_step_and_a_failed_last_upload_is_made_up_for(store, impatient):
    process = held_at(6, store.key, "--out", "a")
    wait_for(lambda: store.steps() == [4, 5])
    answer = threading.Event()
    store.before = lambda method, path: answer.wait(100)
    let_go(6)
    output = process.finish(3)
    assert "Finished at step 20" in output
    assert "whole in a, but not in its mirror" in output
    answer.set()
    assert store.steps() == [4, 5]
    store.before = lambda method, path: None
    assert "Already finished" in cli("resume", "a")
    assert in_place(store) == visible("a")
    store.is_down = True
    assert resume("a").status == "finished"


def test_a_run_resumes_during_an_outage_and_catches_up(store, impatient):
    train(store.key, "hooks.fault={at:{6:SIGTERM}}", HOLD, out="a")
    store.is_down = True
    Path("hold-14").touch()
    process = spawn("resume", "a")
    wait_for(lambda: "it is down. Training goes on" in process.output)
    wait_for(Path("at-14").exists)
    store.is_down = False
    wait_for(lambda: store.steps()[-1] == 12)
    let_go(14)
    process.finish()
    assert in_place(store) == visible("a")


def test_two_live_runs_cannot_share_a_mirror_and_a_frozen_one_loses_it(store, impatient):
    process = held_at(6, store.key, "--out", "a")
    wait_for(lambda: store.steps() == [4, 5])
    with pytest.raises(regkit.UserError, match="A live run on"):
        train(HOLD, store.key, out="b")
    assert not Path("b").exists()

    frozen = [first := psutil.Process(process.pid), *first.children(recursive=True)]
    for each in frozen:
        each.suspend()
    Path("hold-6").rename("away")
    assert train(HOLD, store.key, out="b").status == "finished"
    before = in_place(store)
    Path("hold-14").touch()
    for each in frozen:
        each.resume()
    wait_for(lambda: "lost its mirror" in process.output)
    let_go(14)
    assert "has taken over the mirror" in process.finish(3)
    assert regkit.Run("a").status == "stopped"
    assert in_place(store) == before == visible("b")


def test_what_is_not_this_runs_mirror_is_refused_and_left_alone(store):
    store.put("data/train.csv", b"1,2")
    for url, message in (
        (f"s3://{store.bucket}/data", r"holds other files, such as train\.csv"),
        (f"s3://{store.bucket}/data/train.csv", "holds other files"),
        (f"s3://{store.bucket}-typo/run", "Cannot write to the mirror"),
        (f"file://{Path.cwd()}/new/copy", "inside the run folder"),
    ):
        with pytest.raises(regkit.UserError, match=message):
            train(f"mirror={url}", out="new")
    assert store.objects("") == {"data/train.csv": b"1,2"}
    assert f"{store.bucket}-typo" not in store.backend.buckets

    train(store.key, out="a")
    before = store.objects()
    with pytest.raises(regkit.UserError, match=r"run holds a different experiment:\n  seed"):
        train(store.key, "seed=1", out="new")
    store.is_down = True
    with pytest.raises(regkit.UserError, match="nothing was started"):
        train(store.key, out="new")
    store.is_down = False
    assert not Path("new").exists()
    train("seed=1", out="other")
    assert "holds another run" in cli("resume", store.url, "--out", "other", expect=2)
    assert "and a sweep has many" in cli("sweep", "exp.yaml", store.key, "seed=1,2", expect=2)
    cli("fork", "a", "trainer.steps=22", "--out", "branch")
    cli("predict", "a", "--out", "rows.csv")
    assert store.objects() == before


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("/mnt/backup", "Expected a URL"),
        ("ftp://me:hunter22@host/run", "may not hold a password"),
        ("s3://bucket/run?X-Amz-Signature=abcdefgh", "may not hold a password or a query"),
        ("s3://bucket/a/../b", "may not hold any of"),
        ("file://backup", "three slashes"),
        ("s4://bucket/run", "Protocol not known"),
    ],
)
def test_the_check_refuses_a_url_that_cannot_work(url, message):
    shown = cli("check", "exp.yaml", f"mirror='{url}'", expect=2)
    assert message in shown
    assert "hunter22" not in shown


def test_a_refused_attempt_leaves_the_mirror_as_it_was(store):
    add_parts("""
        @regkit.Hook.register
        class Refusing:
            def __init__(self):
                time.sleep(3)
                raise regkit.UserError("not today")

            def on_metrics(self, step, metrics):
                pass
    """)
    train(store.key, "scheduler=constant", out="a")
    before = in_place(store)
    assert "not today" in cli("resume", "a", "trainer.steps=24", "hooks.refusing=true", expect=2)
    assert in_place(store) == before


def test_damage_on_either_side_displaces_no_valid_checkpoint(store, impatient):
    stopping = "hooks.fault={at:{10:SIGTERM}}"
    train(store.key, stopping, out="a")
    assert store.steps()[-2:] == [8, 10]
    Path("a/checkpoints/step-00000010/state.safetensors").unlink()
    Path("a/checkpoints/step-00000010/state.safetensors").write_bytes(b"rotten")
    before = in_place(store)
    assert "left as it is" in cli("resume", "a", "hooks.fault={at:{9:SIGTERM}}", expect=3)
    assert in_place(store) == before

    store.put("run/checkpoints/step-00000010/model.safetensors", b"rotten")
    assert "Resuming from step 8" in cli("resume", store.url, "--out", "b")
    store.faults.clear()
    shutil.rmtree("b/checkpoints/damaged-step-00000010")
    assert in_place(store) == visible("b")
    assert_same_run("b", train())


def test_the_launcher_uploads_for_a_rank_that_was_killed(store):
    killed = "hooks.fault={at:{14:SIGKILL}}", "launcher.processes=2"
    cli("run", "exp.yaml", store.key, *killed, "--out", "a", expect=1)
    assert in_place(store) == visible("a")
    assert json.loads(store.files()["run.json"])["status"] == "failed"


def test_a_folder_serves_too_also_for_a_finished_run_and_its_extension():
    url, endless = f"file://{Path.cwd()}/backup/run", "scheduler=constant"
    first = weights(train(endless, out="a"))
    Path("a/latest").symlink_to("checkpoints/step-00000020")
    Path("a/data").symlink_to(Path.cwd() / "exp.yaml")
    resume("a", f"mirror={url}")
    cli("resume", url, "--out", "b", "trainer.steps=32")
    assert_same_weights("b", train(endless, "trainer.steps=32"))
    assert Path("b/latest").readlink() == Path("checkpoints/step-00000020")
    assert not Path("b/data").exists()
    assert visible("backup/run") == visible("b")
    assert sorted(os.listdir("backup/run/checkpoints")) == sorted(os.listdir("b/checkpoints"))
    torch.testing.assert_close(weights("backup/run/exports/step-00000020"), first, rtol=0, atol=0)


def test_a_jobs_own_files_come_back_whatever_it_does_with_them():
    add_parts("""
        @regkit.Hook.register
        class Writing:
            def around_run(self, run):
                self.folder = run.dir
                yield

            def before_update(self, step):
                (self.folder / "samples" / f"{step.number}.txt").write_text("new")
                if step.number == 1:
                    (self.folder / "later").mkdir()
                    (self.folder / "both").write_text("a file")
                if step.number == 8:
                    (self.folder / "both").unlink()
                    (self.folder / "both").mkdir()
                    (self.folder / "both/inside").write_text("a folder")
                if step.number == 15:
                    (self.folder / "later/done").touch()
    """)
    keys = f"mirror=file://{Path.cwd()}/copy", "hooks.writing=true"
    keys += ("hooks.fault={at:{6:SIGTERM,10:SIGTERM}}",)
    for name in "abc":
        os.utime(write(f"{name}/samples/mine.txt", "the user's"), (0, 0))
    for name in "abc":
        run = train(*keys, out=name)
        assert set(os.listdir("copy/samples")) == {f"{n + 1}.txt" for n in range(run.step)}
    assert visible("copy") | {"samples/mine.txt": b"the user's"} == visible("c")
    assert run.status == "finished"

    Path("copy/samples/3.txt").unlink()
    assert "samples/3.txt is damaged or missing" in cli("resume", keys[0][7:], "--out", "d")
    shutil.rmtree("copy")
    resume("d")
    assert visible("copy") == visible("d")


def test_a_file_that_is_rewritten_during_its_upload_is_listed_as_it_arrived(store):
    process = held_at(6, store.key, "--out", "a")
    wait_for(lambda: store.steps() == [4, 5])

    def rewrite(method, path):
        if Path("a/.mirror.partial/own.safetensors").exists():
            Path("a/own.safetensors").write_bytes(os.urandom(8))

    store.before = rewrite
    Path("a/own.safetensors").write_bytes(b"first")
    let_go(6)
    process.finish()
    assert store.files()["own.safetensors"]


def test_uploads_go_on_after_the_uploader_is_killed_or_a_mount_has_dropped(impatient):
    Path("hold-10").touch()
    process = held_at(6, f"mirror=file://{Path.cwd()}/mount/run", "--out", "a")
    wait_for(Path("mount/run/checkpoints/step-00000005/checksums.json").exists)
    wait_for(lambda: not Path("a/.mirror.partial").exists())
    Path("mount").rename("dropped")
    let_go(6)
    wait_for(lambda: "Training goes on" in process.output)
    shutil.rmtree("mount", ignore_errors=True)
    Path("dropped").rename("mount")
    (uploader,) = (
        p for p in psutil.Process(process.pid).children() if "uploader" in str(p.cmdline())
    )
    uploader.kill()
    wait_for(Path("mount/run/checkpoints/step-00000008/checksums.json").exists)
    let_go(10)
    process.finish()
    assert visible("mount/run") == visible("a")


def test_other_runs_from_a_mirrored_one_leave_its_mirror_alone():
    url = f"file://{Path.cwd()}/copies"
    train(f"mirror={url}/a", out="a")
    before = visible("copies/a")
    scored = regkit.run("a/config.yaml", ["job=evaluate", "job.source=a"])
    assert (scored.status, scored.config["mirror"]) == ("finished", None)
    assert "is a URL" in cli("check", "exp.yaml", "job=evaluate", f"job.source={url}/a", expect=2)
    fork = "fork", "a", "trainer.steps=22", "scheduler=constant", f"mirror={url}/branch", "--out"
    cli(*fork, "first")
    assert "Already finished" in cli(*fork, "second")
    assert visible("copies/a") == before
    Path("copies/branch/.mirror/manifest-1.json").write_text("{")
    assert [each["run"] for each in regkit.load_runs(url)] == [f"{url}/a"]
    with pytest.raises(regkit.ConfigError, match=r"no checkpoint 3\. .*16, 20"):
        train(f"init={{_name_:pretrained,source:'{url}/a',checkpoint:3}}")


def test_requests_that_arrive_after_a_takeover_change_nothing_that_counts(store):
    train(store.key, "hooks.fault={at:{6:SIGTERM}}", out="a")
    stale = store.objects("")
    cli("resume", store.url, "--out", "b")
    for key, content in stale.items():
        store.put(key, content)
    assert "Already finished" in cli("resume", store.url, "--out", "c")
    assert_same_run("c", "b")


def test_a_log_in_the_folder_and_a_name_that_the_store_refuses_come_back(store):
    odd, keys = os.fsdecode(b"caf\xe9.txt"), (store.key, "hooks.fault={at:{6:SIGTERM}}")
    add_parts(f"""
        @regkit.Hook.register
        class Writing:
            def around_run(self, run):
                (run.dir / {odd!r}).write_text("odd")
                with open(run.dir / "stdout.log", "a") as log:
                    log.write("started ")
                yield
    """)
    for name in "ab":
        write(f"{name}/stdout.log", name)
        run = train(*keys, "hooks.writing=true", out=name)
    assert run.status == "finished"
    assert Path("b/stdout.log").read_text() == "astarted started "
    assert Path("b/stdout.log.replaced-1").read_text() == "b"
    assert store.files()[odd] == b"odd"


def test_what_a_lost_writer_had_under_way_cannot_harm_its_successor(store, impatient):
    last = "checkpoints/step-00000020/state.safetensors"
    process = held_at(6, store.key, "--out", "a")
    wait_for(lambda: store.steps() == [4, 5])
    store.before = lambda method, path: method == "PUT" and path.endswith(last)
    let_go(6)
    process.finish(3)
    assert not Path("a/.mirror.partial").exists()
    store.before = lambda method, path: None
    for name in ("files/late", "manifest-1.json.new"):
        store.put(f"run/.mirror/{name}", b"late")
    cli("resume", store.url, "--out", "b")
    assert b"late" not in store.objects().values()
    store.put(f"run/{last}", b"late")
    assert store.files() == visible("b")


def test_a_restore_makes_room_and_its_files_reach_another_mirror():
    url = f"file://{Path.cwd()}"
    train(out="a")
    for name in ("results/a.txt", "table", "linked/a.txt"):
        os.utime(write(f"a/{name}", "the run's"), (0, 0))
    resume("a", f"mirror={url}/first")
    for name in ("b/results/mine.txt", "b/table/mine.txt", "shared/a.txt"):
        os.utime(write(name, "mine"), (0, 0))
    Path("b/linked").symlink_to("../shared")
    cli("resume", f"{url}/first", "--out", "b", f"mirror={url}/second")
    assert visible("second") == visible("first")
    for name in ("b/results/mine.txt", "b/table.replaced-1/mine.txt", "shared/a.txt"):
        assert Path(name).read_text() == "mine"
