"""The same experiment on any number of processes, however they were started."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support import (
    FIXTURES,
    add_parts,
    assert_same_run,
    assert_same_weights,
    call,
    cli,
    column,
    finish_all,
    free_port,
    mistakes,
    resume,
    spawn,
    spawn_script,
    torchrun,
    train,
    train_by_cli,
    write,
)

import regkit

pytestmark = pytest.mark.usefixtures("project")


def assert_same_experiment(one, other):
    assert (one.dir / "samples.json").read_text() == (other.dir / "samples.json").read_text()
    assert column(one, "lr") == column(other, "lr")
    for name in ("train/loss", "val/loss", "val/accuracy"):
        assert column(one, name) == pytest.approx(column(other, name), abs=1e-5)
    assert_same_weights(one, other, 1e-5)


FIFTY_STEPS = "trainer={steps:50,micro_batch_size:2,clip_grad_norm:1}", "hooks.journal=true"


def test_one_two_and_four_processes_and_a_change_between_them():
    one = train(*FIFTY_STEPS)
    assert_same_experiment(one, train_by_cli(*FIFTY_STEPS, "launcher.processes=2"))
    stop = "hooks.fault={at:{22:SIGTERM},rank:1}"
    saved_on_two = train_by_cli(*FIFTY_STEPS, "launcher.processes=2", stop, expect=143)
    assert saved_on_two.step == 22
    shutil.copytree(saved_on_two.dir, "copy")
    assert_same_experiment(one, resume(saved_on_two, "launcher.processes=1"))
    cli("resume", "copy", "launcher.processes=4")
    assert_same_experiment(one, regkit.Run("copy"))


def test_four_processes_resume_to_the_same_bits():
    settings = *FIFTY_STEPS, "launcher.processes=4"
    four = train_by_cli(*settings)
    assert_same_experiment(train(*FIFTY_STEPS), four)
    stopped = train_by_cli(*settings, "hooks.fault.at={22:SIGTERM}", expect=143)
    cli("resume", stopped.dir)
    assert_same_run(four, stopped)


def test_an_idle_hook_or_a_profiler_leaves_the_weights_of_two_processes_as_they_are():
    add_parts(
        """
        @regkit.Task.register
        class Uneven:
            def step(self, model, batch):
                loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
                return regkit.Output(loss, weight=batch[0].abs().sum().item())

        @regkit.Hook.register
        class Idle:
            def before_update(self, step):
                pass
        """
    )
    settings = "launcher.processes=2", "task=uneven", "trainer={batch_size:12,micro_batch_size:3}"
    settings += ("trainer.loss_per_micro_batch=true",)
    alone = train_by_cli(*settings)
    for looker in ("hooks.idle=true", "profiler=throughput"):
        assert_same_weights(alone, train_by_cli(*settings, looker))


def test_ranks_without_hooks_still_agree_on_a_signal_and_on_text():
    add_parts(
        """
        @regkit.Task.register
        class Noisy:
            calls = 0
            def step(self, model, batch):
                self.calls += model.training
                if model.training and regkit.dist.rank() == 1 and self.calls == 2:
                    regkit.log("note", "from rank 1")
                if model.training and regkit.dist.rank() == 1 and self.calls == 7:
                    os.kill(os.getpid(), signal.SIGUSR1)
                return nn.functional.cross_entropy(model(batch[0]), batch[1])
        """
    )
    run = train_by_cli("launcher.processes=2", "task=noisy", expect=138)
    assert (run.metrics[0]["step"], run.metrics[0]["note"]) == (2, "from rank 1")
    assert run.step == run.read_record()["checkpoint"] == 7


def test_an_impossible_split_is_explained_with_its_numbers():
    text = mistakes("trainer.micro_batch_size=4", "launcher.processes=4")[
        "trainer.micro_batch_size"
    ]
    assert "batch_size 8 makes 2 micro-batches of 4" in text
    assert "to 4 processes. Process counts that fit: 1, 2." in text


def test_an_evaluation_needs_no_even_split():
    settings = "job=evaluate", "trainer.batch_size=3"
    loss = train(*settings).summary["val/loss"]
    assert train_by_cli(*settings, "launcher.processes=2").summary["val/loss"] == pytest.approx(
        loss
    )


def test_other_processes_cannot_import_a_part_from_a_function():
    regkit.Hook.register_value(regkit.Hook.get_value_from_registry("ema"), "local-hook")
    with pytest.raises(regkit.UserError, match="cannot import 'local-hook'"):
        train("hooks.local-hook=true", "launcher.processes=2")


def test_launches_at_one_moment_share_no_folder_or_port():
    launches = [spawn("run", "exp.yaml", "launcher.processes=2") for _ in range(2)]
    for launch in launches:
        launch.finish()
    assert_same_run(*Path("runs/exp").iterdir())


def test_torchrun_gives_one_folder_one_config_and_one_download():
    add_parts(
        """
        from omegaconf import OmegaConf
        OmegaConf.register_new_resolver("die", lambda: random.SystemRandom().getrandbits(30))

        @regkit.Dataset.register
        class Downloaded(Rows):
            def __init__(self):
                super().__init__()
                if not Path("download").exists():
                    time.sleep(0.5)
                    print("fetched", file=open("download", "a"))
                regkit.dist.barrier()
        """
    )
    settings = "data.train=downloaded", "trainer.micro_batch_size=4"
    overrides = (
        "seed=${die:}",
        "name=at-${now:%S-%f}",
        "launcher.processes=7",
        "hooks.fault.at={9:SIGKILL}",
    )
    output = torchrun(
        2, "--max-restarts=1", "-m", "regkit", "run", "exp.yaml", *settings, *overrides
    )
    (run,) = map(regkit.Run, Path("runs").glob("*/*"))
    assert output.count("step 20/20") == output.count("Finished") == output.count("Resuming") == 1
    assert Path("download").read_text() == "fetched\n"
    assert_same_weights(run, train(*settings, f"seed={run.config['seed']}"))
    assert "[rank 0 node " in run.log_file(0).read_text()
    assert " job - restart 1] INFO Resuming" in run.log_file(0).read_text()


def test_under_torchrun_a_mistake_or_a_failure_is_shown_once():
    output = torchrun(2, "-m", "regkit", "run", "exp.yaml", "model.widht=1", expect=1)
    assert output.count("Did you mean 'width'") == 1
    assert not Path("runs").exists()
    fault = "hooks.fault={at:{6:raise},rank:1}"
    output = torchrun(2, "-m", "regkit", "run", "exp.yaml", fault, "--out", "out", expect=1)
    assert (
        output.count("ZeroDivisionError: planned fault")
        == output.count("rank 1 failed at step 6")
        == 1
    )
    assert regkit.Run("out").status == "failed"
    assert "Finished at step 20" in torchrun(2, "-m", "regkit", "resume", "out")


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_checks_that_run_on_every_rank(processes):
    """One start for many checks: each is a function in the script."""
    script = FIXTURES / "on_every_rank.py"
    world = {"WORLD_SIZE": processes, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [spawn_script(script, variables=world | {"RANK": rank}) for rank in range(processes)]
    finish_all(ranks)
    passed = json.loads(Path("passed.json").read_text())
    assert passed == [script.read_text().count("\ndef check_")] * processes


def test_the_export_of_a_compiled_tied_model_loads_without_regkit():
    source = write(
        "tied.py",
        """
        from torch import nn
        class Tied(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
                self.b.weight = self.a.weight
            def forward(self, rows):
                return self.head(self.b(self.a(rows).tanh()))
        """,
    )
    settings = f"model={source}:Tied", "trainer.micro_batch_size=4"
    cli(
        "run",
        "exp.yaml",
        *settings,
        "trainer.compile=aot_eager",
        "launcher.processes=2",
        "--out",
        "out",
    )
    assert_same_weights("out", train(*settings), 1e-6)
    program = """
import sys
sys.modules["regkit"] = None
from safetensors.torch import load_file
from tied import Tied
print(Tied().load_state_dict(load_file("out/model.safetensors")))
"""
    assert "All keys matched" in call([sys.executable, "-c", program])
