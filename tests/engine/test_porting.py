"""What code from other trainers does, and has to work or be refused."""

import pytest
import torch
from support import (
    add_parts,
    assert_same_run,
    check,
    column,
    mistakes,
    resume,
    train,
    weights,
    write,
)

import regkit

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize("workers", [0, 1])
def test_what_is_logged_in_an_evaluation_stays_apart(workers):
    add_parts(
        """
        @regkit.Dataset.register
        class Telling(Rows):
            def __getitem__(self, index):
                regkit.log("size", self.size)
                return super().__getitem__(index)

        @regkit.Task.register
        class Phase:
            def step(self, model, batch):
                regkit.log("train/mode", float(model.training))
                regkit.log("loss", -1)
                return nn.functional.cross_entropy(model(batch[0]), batch[1])
        """
    )
    data = "data.train=telling", "data.val=telling", "data.val.size=9", "data.test=rows"
    run = train("task=phase", *data, f"trainer.workers={workers}")
    seen = {
        n: set(column(run, n)) for n in ("train/mode", "val/mode", "test/mode", "size", "val/size")
    }
    assert list(seen.values()) == [{1}, {0}, {0}, {50}, {9}]
    assert min(column(run, "val/loss")) > 0


def test_the_best_checkpoint_can_follow_a_hooks_metric():
    add_parts(
        """
        @regkit.Hook.register
        class Bleu:
            def around_eval(self, step):
                yield
                regkit.log("val/bleu", -abs(step.number - 10))
        """
    )
    same = "hooks.bleu=true", "hooks.ema=true", "scheduler=constant"
    run = train(*same, "trainer.keep_best=val/bleu")
    assert run.read_record()["best"] == {"step": 10, "metric": "val/bleu", "value": 0}
    averaged = weights(train(*same, "trainer.steps=10"))
    torch.testing.assert_close(dict(run.load_model("best").state_dict()), averaged, rtol=0, atol=0)


def test_a_hook_cannot_change_the_row():
    add_parts(
        """
        @regkit.Hook.register
        class Meddling:
            def on_metrics(self, step, metrics): metrics["train/loss"] = 0
        """
    )
    with pytest.raises(TypeError, match="does not support item assignment"):
        train("hooks.meddling=true")


def test_a_logger_has_its_state_as_it_opens_and_a_hook_the_last_summary():
    add_parts(
        """
        @regkit.Logger.register
        class Tracker:
            id = None
            def open(self, run):
                self.id = self.id or os.urandom(8).hex()
                with open("opened", "a") as file: print(self.id, file=file)
            def log(self, step, values): pass
            def state_dict(self): return {"id": self.id}
            def load_state_dict(self, state): self.id = state["id"]

        @regkit.Hook.register
        class AtTheEnd:
            def around_run(self, run):
                yield
                regkit.log("seen", run.summary["train/loss"])
        """
    )
    run = train("loggers.tracker=true", "hooks.at-the-end=true", "hooks.fault.at={7:SIGTERM}")
    assert resume(run).summary["seen"] == run.summary["train/loss"]
    with open("opened") as file:
        first, second = file
    assert first == second


THAW = """
    @regkit.Hook.register
    class Thaw:
        def __init__(self, adds: bool = False): self.adds = adds
        def around_step(self, step):
            step.model.body.requires_grad_(step.number >= 6)
            if self.adds and step.number == 6:
                step.optimizer.add_param_group({"params": list(step.model.body.parameters())})
            yield
    """


@pytest.mark.parametrize(("adds", "cause"), [(False, "body.0.weight has"), (True, "not resume")])
def test_thawing_what_init_froze_is_refused(adds, cause):
    add_parts(THAW)
    with pytest.raises(regkit.UserError, match=f"{cause}.*step.number >= N"):
        train("init={_name_:freeze,match:body}", f"hooks.thaw.adds={adds}")


def test_thawing_by_the_step_resumes_exactly():
    add_parts(THAW)
    same = "hooks.thaw=true", "scheduler=constant"
    start, early, whole = (train(*same, f"trainer.steps={n}") for n in (0, 5, 20))
    assert torch.equal(weights(start)["body.0.weight"], weights(early)["body.0.weight"])
    assert not torch.equal(weights(start)["body.0.weight"], weights(whole)["body.0.weight"])
    assert_same_run(resume(train(*same, "hooks.fault.at={3:SIGTERM}")), whole)
    assert_same_run(resume(train(*same, "hooks.fault.at={9:SIGTERM}")), whole)


def test_a_tasks_own_parameter_is_refused():
    add_parts(
        """
        @regkit.Task.register
        class Tempered(nn.Module):
            def __init__(self):
                super().__init__()
                self.temperature = nn.Parameter(torch.ones(()))
            def step(self, model, batch): ...
        """
    )
    with pytest.raises(regkit.UserError, match=r"trains = \('temperature',\)"):
        train("task=tempered")


def test_lightnings_callbacks_are_named_with_their_equivalent():
    add_parts(
        """
        @regkit.Hook.register
        class Half:
            def around_run(self, run): yield
            def on_train_batch_end(self, *arguments): ...
        """
    )
    assert "on_train_batch_end. Use around_step" in mistakes("hooks.half=true")["hooks.half"]


def test_hydras_keys_that_ask_for_the_usual_are_passed_over():
    assert check("model._convert_=all", "model._recursive_=true") == check()
    assert "Did you mean 'none'" in mistakes("model._convert_=nome")["model._convert_"]


def test_collate_is_found_through_torchs_wrappers():
    add_parts(
        """
        class Ragged(Rows, torch.utils.data.Dataset):
            def __getitem__(self, index): return torch.ones(1 + index % 4), 0
            def collate(self, samples):
                rows, labels = zip(*samples)
                return torch.stack([row[:1].expand(4) for row in rows]), torch.tensor(labels)

        @regkit.Dataset.register
        def wrapped(mixed: bool = False):
            part, _ = torch.utils.data.random_split(Ragged(), [40, 10])
            return part + (Rows() if mixed else Ragged())
        """
    )
    assert train("data.train=wrapped", "model.classes=3").summary["train/accuracy"] == 1
    with pytest.raises(regkit.UserError, match="collate in different ways"):
        train("data.train=wrapped", "data.train.mixed=true", "model.classes=3")


@pytest.mark.parametrize(("split", "other"), [("train", "val"), ("val", "train")])
def test_all_of_a_file_beside_a_part_of_it_is_refused(split, other):
    write("text.txt", "ab")
    text = "_name_:text,path:text.txt"
    found = mistakes(
        f"data.{split}={{{text}}}",
        f"data.{other}={{{text},split:{other}}}",
        "data.may_overlap=false",
    )
    assert f"Make it '{split}'" in found[f"data.{split}.split"]


def test_a_job_may_only_evaluate():
    add_parts(
        """
        @regkit.Job.register
        def score(loop, model, data, task): loop.evaluate(model, task)

        score.takes_steps = False
        """
    )
    run = train("job=score", "trainer.steps=null", "data.train=null", "model.classes=3")
    assert run.step == 0
    assert run.summary["val/loss"] > 0


@pytest.mark.parametrize("name", ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_a_copy_under_mpirun_is_refused(monkeypatch, name):
    monkeypatch.setenv(name, "4")
    for processes in (1, 2):
        with pytest.raises(regkit.UserError, match=f"mpirun's 4 copies .* env -u {name}"):
            train(f"launcher.processes={processes}")
    monkeypatch.setenv(name, "1")
    assert train("trainer.steps=1").status == "finished"
