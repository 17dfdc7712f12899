import json
import logging
import random
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from support import add_parts, assert_same_run, assert_same_weights, column, resume, train, weights
from torch.nn import functional

import regkit
from regkit.runtime import devices

pytestmark = pytest.mark.usefixtures("project")
NO_RANDOMNESS = "model.dropout=0", "data.train.augment=false"


def stacked(indices, device):
    rows = regkit.Dataset.load("rows", augment=False)
    batch = torch.utils.data.default_collate([rows[index] for index in indices])
    return [each.to(device) for each in batch]


@pytest.mark.on_device
@pytest.mark.parametrize("micro", ["null", 2])
def test_it_is_the_loop_one_would_write(micro, device):
    settings = "scheduler=constant", "hooks.journal=true", "trainer.clip_grad_norm=0.5"
    run = train(*NO_RANDOMNESS, *settings, f"trainer.micro_batch_size={micro}")
    model = train(*NO_RANDOMNESS, "trainer.steps=0").load_model().to(device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    for indices in json.loads((run.dir / "samples.json").read_text()):
        inputs, labels = stacked(indices, device)
        loss = functional.cross_entropy(model(inputs), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step(), optimizer.zero_grad(), losses.append(loss.item())
    torch.testing.assert_close(weights(run), model.state_dict(), check_device=False)
    rel = 1e-6 if device == "cpu" else 1e-5  # cuBLAS chooses its kernel by the batch's size
    assert run.metrics[0]["train/loss"] == pytest.approx(sum(losses[:3]) / 3, rel)
    inputs, labels = stacked(range(21), device)
    assert run.summary["val/loss"] == pytest.approx(
        functional.cross_entropy(model(inputs), labels).item(), rel
    )


@pytest.mark.on_device
def test_the_seed_decides_and_hooks_and_evaluation_do_not():
    add_parts(
        """
        @regkit.Hook.register
        class Drawing:
            def around_step(self, step):
                torch.rand(3), random.random()
                yield
        """
    )
    run = train()
    assert_same_run(run, train())
    assert_same_weights(run, train("hooks.drawing=true", "data.val=null", "trainer.log_every=1"))
    assert not torch.equal(weights(run)["head.weight"], weights(train("seed=1"))["head.weight"])


def test_epochs_round_up_and_evaluate_at_each_end():
    run = train("trainer={steps:null,epochs:3,eval_every:null}")
    assert [row["step"] for row in run.metrics if "val/loss" in row] == [7, 13, 19]


def test_named_sets_and_a_test_set_that_is_scored_once():
    run = train("~data.val", "data.val.a=rows", "data.val.b={_name_:rows,size:3}", "data.test=rows")
    assert len(column(run, "val/a/loss")) == len(column(run, "val/b/accuracy")) == 4
    assert column(run, "test/accuracy") == [run.summary["test/accuracy"]]
    assert len({row["step"] for row in run.metrics}) == len(run.metrics)


def test_evaluations_draw_the_same_each_time():
    assert len(set(column(train("optimizer.lr=0", "data.val.augment=true"), "val/loss"))) == 1


@pytest.mark.on_device
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", "bfloat16"), ("fp16", "float16")])
def test_mixed_precision(precision, dtype, device):
    add_parts(
        f"""
        forward = TinyNet.forward
        def checked(self, rows):
            logits = forward(self, rows)
            assert (logits.dtype, logits.device.type) == (torch.{dtype}, "{device}")
            return logits
        @regkit.Model.register
        class Checked(TinyNet):
            forward = checked
        """
    )
    settings = "model=checked", f"trainer.precision={precision}", "trainer.micro_batch_size=4"
    run = train(*settings)
    assert run.summary["val/loss"] == pytest.approx(
        train("trainer.micro_batch_size=4").summary["val/loss"], abs=0.1
    )
    assert weights(run)["head.weight"].dtype == torch.float32
    assert_same_run(run, resume(train(*settings, "hooks.fault.at={6:SIGTERM}")))


@pytest.mark.on_device(fake=False)
def test_compile_keeps_names_and_results(device):
    from torch._dynamo.utils import counters

    before = counters["stats"]["unique_graphs"]
    assert_same_weights(train("trainer.compile=aot_eager"), train(), 1e-6)
    assert counters["stats"]["unique_graphs"] > before
    if device != "cpu":  # on the CPU, inductor spends 20 seconds or more in the C++ compiler
        inductor, no_dropout = "trainer.compile=inductor", "model.dropout=0"  # it draws other masks
        assert_same_weights(train(inductor, no_dropout), train(no_dropout), 1e-4)
        assert_same_run(train(inductor), resume(train(inductor, "hooks.fault.at={6:SIGTERM}")))


@pytest.mark.parametrize("device", ["cuda", "mps", "xpu"])
def test_a_missing_device_is_refused(device):
    if torch.get_device_module(device).is_available():
        pytest.skip("this machine has one")
    with pytest.raises(regkit.UserError, match=f"trainer.device is {device}, but"):
        train(f"trainer.device={device}")


def test_a_run_leaves_the_process_as_it_found_it():
    add_parts(
        """
        @regkit.Hook.register
        class Probe:
            def before_update(self, step):
                assert torch.are_deterministic_algorithms_enabled() and torch.get_num_threads() == 2
        """
    )

    def state():
        loggers = [
            (each.level, each.propagate, list(each.handlers))
            for each in map(logging.getLogger, ("", "regkit"))
        ]
        handlers = [signal.getsignal(number) for number in (2, 10, 12, 15)]
        settings = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
        return loggers, handlers, settings, random.getstate(), torch.get_rng_state().tolist()

    before = state()
    train("hooks.probe=true", "trainer={deterministic:true,threads:2}")
    with pytest.raises(ZeroDivisionError):
        train("hooks.fault.at={2:raise}")
    assert state() == before


@dataclass(frozen=True)
class Batch:
    nest: dict
    name: str


def test_nested_batches_reach_the_device_whole():
    batch = Batch({"pair": (torch.ones(1), ["a", torch.ones(2)]), "none": None}, "x")
    moved = devices.to_device(batch, "meta")
    first, (text, second) = moved.nest["pair"]
    assert first.is_meta and second.is_meta and not batch.nest["pair"][0].is_meta
    assert (text, moved.name, moved.nest["none"], type(moved.nest["pair"])) == (
        "a",
        "x",
        None,
        tuple,
    )


def test_log_takes_scalars_text_and_images():
    add_parts(
        """
        @regkit.Hook.register
        class Chatty:
            def before_update(self, step):
                regkit.log("number", torch.tensor([float(step.number)]))
                regkit.log("broken", float("nan"))
                if step.number == 4:
                    regkit.log("note", "[red]é")
                    regkit.log("../pic", torch.ones(3, 2, 5))
        """
    )
    run = resume(train("hooks.chatty=true", "hooks.fault.at={4:SIGTERM}"))
    assert [(row["step"], row["number"]) for row in run.metrics[:3]] == [(3, 2), (4, 4), (5, 5)]
    assert column(run, "note") == ["[red]é"]
    picture = (run.dir / run.metrics[1]["../pic"]["image"]).read_bytes()
    assert picture[1:4] == b"PNG" and picture[16:24] == bytes([0, 0, 0, 5, 0, 0, 0, 2])
    assert run.summary["broken"] != run.summary["broken"]
    for line in run.metrics_file.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


def test_a_logger_is_opened_fed_and_closed():
    add_parts(
        """
        @regkit.Logger.register
        class Notes:
            def open(self, run): self.seen = [run.status]
            def log(self, step, values): self.seen.append(step)
            def close(self, status): print(*self.seen, status, file=open("notes", "a"))
        """
    )
    train("loggers.notes=true", "trainer.steps=6")
    train("loggers.notes=true", "hooks.fault.at={3:SIGTERM}")
    with pytest.raises(ZeroDivisionError):
        train("loggers.notes=true", "hooks.fault.at={1:raise}")
    assert (
        Path("notes").read_text() == "running 3 5 6 finished\nrunning 3 stopped\nrunning failed\n"
    )


@pytest.mark.parametrize(
    ("returned", "words"),
    [("1.0", "The loss is a float"), ("model(batch[0])", r"'loss' has shape \[8, 3\]")],
)
def test_a_bad_loss_is_explained(returned, words):
    add_parts(
        f"@regkit.Task.register\nclass Bad:\n    def step(self, model, batch): return {returned}"
    )
    with pytest.raises(regkit.UserError, match=words):
        train("task=bad")


def test_a_job_may_break_out_keep_counters_and_need_no_data():
    add_parts(
        """
        @regkit.Job.register
        def wander(loop, model, optimizer):
            seen = {"total": 0.0}
            for step in loop.steps({"optimizer": optimizer, "seen": seen}):
                seen["total"] += random.random()
                for _ in step:
                    step.backward(model(torch.randn(2, 4)).square().mean())
                step.update(optimizer)
                if step.number == 9:
                    break
            return seen
        """
    )
    settings = "job=wander", "~task", "~scheduler", "data={train:null,val:null}", "model.classes=2"
    run = train(*settings)
    assert (run.status, run.step) == ("finished", 9)
    assert_same_run(run, resume(train(*settings, "hooks.fault.at={5:SIGTERM}")))


def test_a_submitting_launcher_gets_a_prepared_folder():
    add_parts(
        """
        @regkit.Launcher.register
        class Later:
            def launch(self, run):
                Path("command").write_text(json.dumps(run.command))
                return "by hand"

        @regkit.Launcher.register
        class Broken:
            script = "no method of the SLURM launcher's"
            def launch(self, run): os.system("false")
        """
    )
    from support import call

    with pytest.raises(regkit.RunError, match="they did not start") as caught:
        train("launcher=broken")
    assert caught.value.run.status == "failed"
    run = train("launcher=later")
    assert (run.status, run.read_record()["attempts"]) == ("queued", [])
    assert "Finished at step 20" in call(json.loads(Path("command").read_text()))
    assert_same_run(run, train())
