"""`trainer.checkpoint_format: sharded`, held to plain checkpoints and to torch's own reader."""

import shutil
from pathlib import Path

import pytest
import sharding_checks as checks
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from sharding_checks import TWO
from support import (
    add_parts,
    assert_same_run,
    assert_same_weights,
    cli,
    mistakes,
    resume,
    train,
    train_by_cli,
    weights,
    write,
)

import regkit
from regkit.engine import checkpointing

pytestmark = pytest.mark.usefixtures("project")
SHARDED, FSDP = "trainer.checkpoint_format=sharded", "trainer.strategy=fsdp"
PLAIN, STOP = "trainer.checkpoint_format=plain", "hooks.fault.at={7:SIGTERM}"


def bytes_by_rank(checkpoint):
    files = [*checkpoint.glob("model/shard-*"), *checkpoint.glob("state/shard-*")]
    ranks = sorted({file.name.split("-")[1] for file in files})
    return [sum(f.stat().st_size for f in files if f.name.split("-")[1] == r) for r in ranks]


def test_under_fsdp_nothing_is_gathered_and_it_resumes_anywhere():
    checks.use_sharded_project()
    add_parts(
        """
        from torch.distributed.tensor import DTensor
        import regkit.weights.shard_writing

        regkit.weights.shard_writing.FILE_BYTES = 300_000

        @regkit.Hook.register
        class NoGathering:
            def around_run(self, run):
                self.full_tensor = DTensor.full_tensor
                DTensor.full_tensor = None
                yield

            def around_eval(self, step):
                DTensor.full_tensor = self.full_tensor if step.is_export else None
                yield
        """
    )
    hooks = "hooks={ema:true,no-gathering:true}"
    plain = train_by_cli(TWO, FSDP, PLAIN, "hooks.ema=true")
    stopped = train_by_cli(TWO, FSDP, SHARDED, hooks, STOP, expect=143)
    assert (plain.read_record()["format"], stopped.read_record()["format"]) == (1, 2)
    checkpoint = stopped.checkpoints_dir / "step-00000007"
    assert len(list(checkpoint.glob("state/shard-00002-*"))) > 1
    assert {f.suffix for f in checkpoint.rglob("*") if f.is_file()} <= {".json", ".safetensors"}
    on_two = sum(bytes_by_rank(checkpoint))
    for name in ("one", "replicas", "to-plain"):
        shutil.copytree(stopped.dir, name)
    cli("resume", stopped.dir)
    assert_same_run(stopped, plain)
    cli("resume", "to-plain", "trainer.checkpoint_format=plain", "hooks.no-gathering=false")
    assert_same_run("to-plain", plain)
    assert_same_weights(resume("one", "launcher.processes=1", "trainer.strategy=ddp"), plain, 1e-5)
    cli("resume", "replicas", "launcher.processes=4", "trainer.fsdp.shard_over=2")
    assert_same_weights("replicas", plain, 1e-5)
    sizes = bytes_by_rank(Path("replicas/checkpoints/step-00000020"))
    assert len(sizes) == 4 and sum(sizes) < 1.05 * on_two


def test_uneven_and_empty_shards_are_read_by_all_that_reads_a_checkpoint():
    checks.use_sharded_project()
    keys = "trainer={batch_size:12,steps:4,eval_every:2,keep_every:2}", "model={width:2}"
    plain = train_by_cli("launcher.processes=3", FSDP, PLAIN, *keys, "hooks.ema=true")
    run = train_by_cli("launcher.processes=3", FSDP, SHARDED, *keys, "hooks.ema=true")
    checkpoint = run.checkpoints_dir / "step-00000002"
    expected = load_file(plain.checkpoints_dir / "step-00000002/model.safetensors")
    by_torch = {name: torch.zeros_like(each) for name, each in expected.items()}
    reader = dcp.HuggingFaceStorageReader(str(checkpoint / "model"))
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(by_torch, storage_reader=reader, no_dist=True)
    torch.testing.assert_close(by_torch, expected, rtol=0, atol=0)
    torch.testing.assert_close(dict(run.load_model(2).state_dict()), expected, rtol=0, atol=0)
    for source in (f"{run.dir},checkpoint:2", checkpoint):
        loaded = train("trainer.steps=0", keys[1], f"init={{_name_:pretrained,source:{source}}}")
        torch.testing.assert_close(weights(loaded), expected, rtol=0, atol=0)
    scored = train("trainer.steps=0", keys[1], f"job={{_name_:evaluate,source:{checkpoint}}}")
    torch.testing.assert_close(weights(scored), expected, rtol=0, atol=0)

    for name, each in (("a", plain), ("b", run)):
        cli("fork", each.dir, "--step=2", "optimizer.lr=0.1", "--out", name)
        cli("predict", each.dir, "--checkpoint=2", "--out", f"{name}.jsonl")
    assert_same_run("a", "b")
    assert regkit.Run("b").read_record()["format"] == 2
    assert Path("a.jsonl").read_text() == Path("b.jsonl").read_text()
    for each in (plain, run, regkit.Run("b")):
        each.weights_file.unlink()
    assert "step 4: 18 tensors, bit-identical" in cli("diff", plain.dir, run.dir)
    assert "embed.weight: by up to" in cli("diff", "b", run.dir, expect=1)


def test_without_fsdp_the_ranks_share_the_writing_and_keep_their_own_state():
    keys = TWO, "model={norm:true,width:4000}", "hooks={ema:true,journal:true}"
    keys += "trainer={test_on:best,keep_best_mode:max}", "data.test=rows"
    stopped = train_by_cli(*keys, SHARDED, STOP, expect=143)
    first, second = bytes_by_rank(stopped.checkpoints_dir / "step-00000007")
    assert 0.7 < first / second < 1.4
    cli("resume", stopped.dir)
    assert_same_run(stopped, train_by_cli(*keys))


def test_a_plain_run_goes_on_sharded_and_replays():
    keys = "trainer={exact:true,micro_batch_size:2,keep_last:9}", "model.norm=true"
    run = train(*keys, STOP)
    cli("resume", run.dir, SHARDED, TWO)
    assert_same_run(run, train(*keys))
    assert run.read_record()["format"] == 2
    assert "to the bit, in the metrics" in cli("replay", run.dir, "--step=12")


DAMAGE = {
    "the other rank's file": lambda folder: next(folder.glob("state/shard-00002-*")).write_text(""),
    "index": lambda folder: (folder / "model/index.json").unlink(),
    "folder": lambda folder: shutil.rmtree(folder / "state"),
}


def test_a_damaged_checkpoint_gives_way_to_the_one_before():
    unbroken, stopped = train_by_cli(TWO), train_by_cli(TWO, SHARDED, STOP, expect=143)
    for name, damage in DAMAGE.items():
        run = regkit.Run(shutil.copytree(stopped.dir, name))
        damage(run.checkpoints_dir / "step-00000007")
        with pytest.raises(regkit.UserError, match="is damaged"):
            run.load_model(7)
        assert cli("resume", run.dir).count("step-00000007 is damaged") == 1
        assert_same_run(run, unbroken)


@pytest.mark.parametrize("how", ["killed", "full"])
def test_a_rank_that_fails_to_write_leaves_no_checkpoint(how):
    add_parts(
        """
        import errno
        import regkit.weights.shard_writing as writing

        def failing(path, checksums, opening=writing.open_hashed):
            how = Path("fail")
            if regkit.dist.rank() == 1 and "00000008" in str(path) and how.exists():
                if how.read_text() == "killed":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, "No space left on device")
            return opening(path, checksums)

        writing.open_hashed = failing
        """
    )
    write("fail", how)
    output = cli("run", "exp.yaml", TWO, SHARDED, "--out", "out", expect=1)
    assert ("killed by SIGKILL" if how == "killed" else "No space left on device. Free") in output
    assert "Traceback" not in output
    assert max(Path("out/checkpoints").glob("step-*")).name == "step-00000005"
    Path("fail").unlink()
    cli("resume", "out")
    assert_same_run("out", train_by_cli(TWO))
    assert not list(Path("out/checkpoints").glob(".*"))


@pytest.mark.on_device
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_one_process_it_resumes_to_the_same_bits(strategy):
    keys = f"trainer.strategy={strategy}", "hooks.ema=true"
    assert_same_run(resume(train(*keys, SHARDED, STOP)), train(*keys))


def test_a_run_that_waits_for_saves_says_so_once(monkeypatch):
    add_parts(
        """
        import regkit.engine.checkpointing
        regkit.engine.checkpointing.LEAST_SECONDS_TO_WARN = 0

        @regkit.Hook.register
        class Heavy(Journal):
            def state_dict(self):
                time.sleep(0.2)
                return {}
        """
    )
    monkeypatch.setattr(checkpointing, "LEAST_SECONDS_TO_WARN", 0)
    log = train_by_cli(TWO, "hooks.heavy=true").log_file(0).read_text()
    assert log.count("waiting for checkpoints. With trainer.checkpoint_format=sharded") == 1
    assert "Raise trainer.checkpoint_every" in train("hooks.heavy=true").log_file(0).read_text()
    once = train("hooks.heavy=true", "trainer={checkpoint_every:null,keep_best:null}")
    assert "waiting for" not in once.log_file(0).read_text()


def test_deepspeed_is_refused():
    found = mistakes(SHARDED, "trainer.strategy=deepspeed")
    assert "it has to be plain" in found["trainer.checkpoint_format"]
