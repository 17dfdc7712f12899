"""Parts know where the run is; intervals and schedules count in epochs."""

import pytest
import torch
from support import (
    add_parts,
    assert_same_run,
    assert_same_weights,
    check,
    column,
    mistakes,
    resume,
    train,
    train_by_cli,
    weights,
)
from torch.nn import functional

import regkit
from regkit.kinds.logged import collecting
from regkit.runs.checkpoints import saved_steps

pytestmark = pytest.mark.usefixtures("project")
STOP = "hooks.fault.at={7:SIGTERM}"
RAMPED = """
    @regkit.Dataset.register
    class Ramped(Rows):
        def __getitem__(self, index):
            now = regkit.progress()
            for name in ("step", "total_steps", "fraction", "epoch"):
                regkit.log(f"loaded/{name}", getattr(now, name) or 0)
            row, label = super().__getitem__(index)
            return row * (1 + now.fraction), label

    @regkit.Dataset.register
    class RampedStream(Stream):
        def __init__(self):
            self.rows = Ramped()
"""


def test_a_sample_sees_the_step_that_it_is_loaded_for():
    add_parts(RAMPED)
    keys = "data={train:ramped,val:ramped}", "trainer={log_every:1,micro_batch_size:4}"
    run = train(*keys, "trainer.workers=2")
    assert column(run, "loaded/step") == list(range(1, 21))
    assert column(run, "loaded/total_steps") == [20] * 20
    assert column(run, "loaded/fraction") == pytest.approx([done / 20 for done in range(20)])
    assert column(run, "loaded/epoch") == [done * 8 // 50 for done in range(20)]
    assert column(run, "val/loaded/step") == [5, 10, 15, 20]
    assert_same_run(run, resume(train(*keys, STOP)))
    assert_same_weights(run, train_by_cli(*keys, "launcher.processes=2", "trainer.workers=1"))
    assert regkit.progress().total_steps is None


def test_a_stream_that_reads_it_resumes_and_is_extended():
    add_parts(RAMPED)
    keys = "data.train=ramped-stream", "model.classes=3"
    run = train(*keys)
    assert_same_run(run, resume(train(*keys, "trainer.workers=2", STOP)))
    assert resume(run, "trainer.steps=23").summary["loaded/total_steps"] == 23


def test_a_scheduler_that_counts_epochs_has_a_hand_written_loops_rates():
    keys = "scheduler={_name_:step-lr,step_size:2,gamma:0.1}", "trainer.scheduler_interval=epoch"
    keys += "trainer={epochs:5,log_every:1}", "data.train.size=24"
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.01)
    scheduler, rates = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.1), []
    for _ in range(5):
        rates += scheduler.get_last_lr() * 3
        optimizer.step()
        scheduler.step()
    assert column(train(*keys), "lr") == rates
    assert column(resume(train(*keys, "trainer.epochs=3"), "trainer.epochs=5"), "lr") == rates
    linear = train(*keys, "scheduler={_name_:linear}")
    assert column(linear, "lr")[::3] == pytest.approx([0.01, 0.008, 0.006, 0.004, 0.002])


def test_intervals_in_epochs_and_checkpoints_that_stay():
    keys = "trainer={eval_every:0.5epochs,checkpoint_every:2epochs,keep_last:9,keep_best:null}"
    run = train(keys)
    assert [row["step"] for row in run.metrics if "val/loss" in row] == [4, 7, 10, 13, 16, 19, 20]
    assert saved_steps(run.checkpoints_dir) == [13, 20]
    run = train("trainer={keep_every:6,keep_last:1,keep_best:null}", "hooks.fault.at={14:SIGTERM}")
    assert saved_steps(resume(run, "trainer.keep_every=null").checkpoints_dir) == [6, 12, 20]
    assert "as in 2epochs" in mistakes("trainer.eval_every=2eras")["trainer.eval_every"]
    with pytest.raises(regkit.UserError, match=r"trainer\.eval_every counts epochs"):
        train("data.train=stream", "model.classes=3", "trainer.eval_every=1epoch")


def test_from_reads_the_runs_length():
    sizes = "max_lr:0.1,total_steps:{_from_:trainer.total_steps}"
    width = "model.width={_from_:trainer.steps_per_epoch}"
    run = train(f"scheduler={{_name_:one-cycle-lr,{sizes}}}", "trainer.epochs=2", width)
    assert run.read_record()["from_data"]["trainer.total_steps"] == run.step == 13
    assert run.load_model().head.in_features == 7
    assert "${trainer.steps}" in mistakes("model.width={_from_:trainer.steps}")["model.width"]


def test_an_override_of_one_length_replaces_the_other():
    assert check("trainer.epochs=2")["trainer"]["steps"] is None
    assert resume(train("trainer.epochs=1"), "trainer.steps=9").step == 9
    assert "not both" in str(mistakes("trainer.epochs=2", "trainer.steps=3"))


@pytest.mark.parametrize("hooks", ["", "ema:true"])
def test_the_best_checkpoint_is_tested_and_reported(hooks):
    add_parts(
        """
        @regkit.Hook.register
        class Ruin:
            def around_step(self, step):
                yield
                if step.number > 15:
                    step.model.head.bias.data[0] += 3
        """
    )
    keys = "data.test={_name_:rows,size:9,augment:false}", "trainer.test_on=best"
    run = train(*keys, f"hooks={{ruin:true,{hooks}}}".replace(",}", "}"))
    test = regkit.Dataset.load("rows", size=9, augment=False)
    rows, labels = regkit.collate([test[index] for index in range(9)])
    loss = functional.cross_entropy(run.load_model("best")(rows), labels).item()
    assert run.summary["test/loss"] == pytest.approx(loss)
    assert run.summary["tested_step"] == 15
    assert run.summary["val/loss"] == min(column(run, "val/loss")) < column(run, "val/loss")[-1]
    assert weights(run)["head.bias"][0] > 5
    assert run.predict(test)["probability/0"].equal(run.predict(test, "best")["probability/0"])
    assert train(*keys).summary["tested_step"] == 20
    assert "needs data.val" in mistakes(*keys, "data.val=null")["trainer.test_on"]


def test_a_batch_of_images_is_logged_as_a_grid():
    pillow = pytest.importorskip("PIL.Image")
    add_parts(
        """
        @regkit.Hook.register
        class Pictures:
            def around_step(self, step):
                regkit.log("grid", torch.arange(1, 6.0).view(5, 1, 1, 1).expand(5, 3, 2, 6) / 5)
                yield
        """
    )
    run = train("hooks.pictures=true", "trainer.steps=1")
    with pillow.open(run.dir / run.metrics[0]["grid"]["image"]) as grid:
        assert grid.size == (20, 5)
        shades = [grid.getpixel((x, y))[0] for y in (0, 3) for x in (0, 7, 14)]
    assert shades == [51, 102, 153, 204, 255, 0]


RAMP = torch.tensor([[0.0, 0.25, 0.75, 1.0]] * 2)


@pytest.mark.parametrize(
    ("image", "shades"),
    [
        (RAMP / 5, [0, 13, 38, 51]),
        ((RAMP * 200).byte(), [0, 50, 150, 200]),
        (RAMP * 2 - 1, [0, 64, 191, 255]),
        ((RAMP * 2 - 1).half().expand(4, 3, 2, 4), [0, 64, 191, 255]),
        (RAMP * 255, [0, 64, 191, 255]),
        ((RAMP * 60_000).numpy().astype("u2"), [0, 64, 191, 255]),
        (torch.tensor([[-1, torch.nan, torch.inf, 1]] * 2), [0, 0, 255, 255]),
    ],
)
def test_a_logged_image_loses_none_of_its_range(image, shades):
    with collecting() as logged:
        regkit.log("image", image)
    assert logged[0][1].pixels[0, :4, 0].tolist() == shades


def test_a_picture_of_16_bits_is_not_clipped():
    pillow = pytest.importorskip("PIL.Image")
    with collecting() as logged:
        regkit.log("image", pillow.fromarray((RAMP * 60_000).numpy().astype("u2")))
    assert logged[0][1].pixels[0, :, 0].tolist() == [0, 64, 191, 255]


def test_a_batch_larger_than_an_epoch_is_refused():
    with pytest.raises(regkit.UserError, match=r"set trainer\.batch_size=50"):
        train("trainer={epochs:3,batch_size:64}")
    assert train("trainer={epochs:3,batch_size:50}").step == 3
    assert train("trainer={steps:2,batch_size:64}").step == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_has_to_be_as_long_as_it_says(workers):
    add_parts(
        """
        @regkit.Dataset.register
        class Sized:
            def __init__(self, says: int):
                self.says = says
            def __len__(self):
                return self.says
            def __iter__(self):
                return ((torch.full((4,), n / 20), n % 3) for n in range(20))
        """
    )
    keys = "model.classes=3", f"trainer={{epochs:2,workers:{workers}}}"
    for says in (16, 30):
        with pytest.raises(regkit.UserError, match=f"__len__ of {says} and yields 20 samples"):
            train(*keys, f"data.train={{_name_:sized,says:{says}}}")
    keys += ("data.train={_name_:sized,says:20}",)
    assert resume(train(*keys, "hooks.fault.at={2:SIGTERM}")).step == 5
    assert train(*keys, "data.train.says=30", "trainer={steps:5,epochs:null}").step == 5


def test_a_sampler_of_another_length_does_not_count_epochs():
    add_parts(
        """
        @regkit.Sampler.register
        class FirstHalf:
            def __len__(self):
                return 24
            def indices(self, step):
                return range(step % 3 * 8, step % 3 * 8 + 8)
        """
    )
    with pytest.raises(regkit.UserError, match="a length of 24, and an epoch is the 50"):
        train("data.sampler=first-half", "trainer.epochs=1")
    assert train("data.sampler=first-half", "trainer.steps=1").step == 1


def test_an_epoch_of_overlapping_windows_is_refused():
    keys = f"data.train={{_name_:text,path:{__file__},split:train}}", "trainer.epochs=1"
    assert "an epoch is 64 passes" in mistakes(*keys)["data.train"]
    check(*keys, "data.train.stride=64")
    check(keys[0])
