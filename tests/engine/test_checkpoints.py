import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch
from support import add_parts, assert_same_run, cli, column, resume, train

import regkit
from regkit.runs import checkpoints

pytestmark = pytest.mark.usefixtures("project")


def saved(run):
    return checkpoints.saved_steps(run.checkpoints_dir)


def stopped_at(step, *overrides):
    return train(f"hooks.fault.at={{{step}:SIGTERM}}", *overrides)


def test_the_last_and_the_best_are_kept():
    assert saved(train("trainer.keep_best=null")) == [16, 20]
    assert saved(train("trainer.keep_best_mode=max", "trainer.keep_last=3")) == [5, 12, 16, 20]
    assert saved(train("trainer={checkpoint_every:0s,keep_last:99}")) == list(range(1, 21))
    assert saved(train("trainer={checkpoint_every:1h,keep_best:null}")) == [20]


@pytest.mark.on_device
def test_training_goes_on_while_a_checkpoint_is_written(monkeypatch):
    from regkit.weights.packing import Packed

    later_step, write = threading.Event(), Packed.write
    monkeypatch.setattr(
        Packed, "write", lambda *arguments: later_step.wait(60) and write(*arguments)
    )

    @regkit.Hook.register
    class Release:
        def around_run(self, run):
            self.run = run
            yield

        def before_update(self, step):
            if step.number == 7:
                assert saved(self.run) == []
                later_step.set()

    settings = "trainer={keep_last:9,keep_best:null}"
    run = train("hooks.release=true", settings)
    assert torch.equal(run.load_model(4).head.weight, train(settings).load_model(4).head.weight)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "flipped": lambda folder: flip_a_bit(folder / "model.safetensors"),
    "truncated": lambda folder: (folder / "state.safetensors").write_bytes(b""),
    "missing": lambda folder: (folder / "model.safetensors").unlink(),
    "checksums": lambda folder: (folder / "checksums.json").write_text("{}"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, capsys):
    run = stopped_at(14)
    DAMAGE[damage](run.checkpoints_dir / "step-00000014")
    with run.metrics_file.open("a") as file:
        file.write('{"step": 15, "torn')
    assert run.metrics[-1]["step"] == 12
    assert_same_run(resume(run), train())
    assert "step-00000014 is damaged" in capsys.readouterr().err


def test_with_no_sound_checkpoint_it_never_starts_over():
    run = stopped_at(14)
    before = run.metrics
    for folder in run.checkpoints_dir.iterdir():
        DAMAGE["flipped"](folder)
    for _ in range(2):
        with pytest.raises(regkit.UserError, match=r"No valid checkpoint"):
            resume(run)
    shutil.rmtree(run.checkpoints_dir)
    with pytest.raises(regkit.UserError, match="all are gone"):
        resume(run)
    assert (run.status, run.step, run.metrics) == ("stopped", 14, before)


def test_a_full_disk_fails_with_its_cause_and_costs_no_checkpoint():
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    run = stopped_at(6, "model.width=2000", "trainer.keep_last=1", "trainer.keep_best=null")
    output = cli("resume", run.dir, expect=1, preexec_fn=limit_file_size)
    assert "step-00000008: File too large. Free some space" in output
    assert "Traceback" not in output
    assert [path.name for path in run.checkpoints_dir.iterdir()] == ["step-00000006"]
    assert_same_run(resume(run), train("model.width=2000"))


@pytest.mark.on_device
def test_every_stateful_part_is_restored():
    add_parts(
        """
        class Counting:
            count = 0
            def state_dict(self): return {"count": numpy.int64(self.count)}
            def load_state_dict(self, state): self.count = int(state["count"])

        @regkit.Task.register
        class Annealed(Counting):
            def step(self, model, batch):
                self.count += model.training
                return nn.functional.cross_entropy(model(batch[0]) * self.count, batch[1])

        @regkit.Logger.register
        class Rows_(Counting):
            def log(self, step, values): self.count += 1
            def close(self, status): Path("rows").write_text(str(self.count))

        @regkit.Hook.register
        class GradientNoise:
            def before_update(self, step):
                step.model.head.bias.grad += torch.randn_like(step.model.head.bias)
        """
    )
    parts = (
        "task=annealed",
        "loggers.rows=true",
        "hooks=[gradient-noise,ema,early-stop]",
        "model.norm=true",
    )
    run = resume(stopped_at(9, *parts))
    assert Path("rows").read_text() == str(len(run.metrics))
    assert_same_run(run, train(*parts))


def test_state_that_cannot_be_saved_is_refused_before_training():
    add_parts("Journal.state_dict = lambda self: {'rng': random.Random()}")
    with pytest.raises(regkit.UserError, match=r"hooks.journal \(journal\).rng is a Random"):
        train("hooks.journal=true", out="out")
    assert regkit.Run("out").metrics == []


def test_max_time_stops_and_each_attempt_gets_further():
    run = train("trainer.max_time=0s")
    assert (run.status, run.step, saved(run)) == ("stopped", 1, [1])
    assert "Stopped by trainer.max_time at step 2" in cli("resume", run.dir)
    assert_same_run(resume(run, "trainer.max_time=null"), train())


def test_a_failure_in_the_final_evaluation_costs_no_training():
    with pytest.raises(OSError, match="unreadable"):
        train("data.test={_name_:rows,bad_index:0}", "data.train.fetched=fetched", out="out")
    Path("fetched").unlink()
    run = resume("out", "data.test.bad_index=null")
    assert not Path("fetched").exists()
    assert_same_run(run, train("data.test=rows"))
    assert len(column(run, "test/loss")) == 1
