"""What a large run wants of FSDP, each held to the same run on one process."""

import json
import shutil
from pathlib import Path

import pytest
import sharding_checks as checks
import torch
from safetensors.torch import load_file
from sharding_checks import TWO
from support import (
    FIXTURES,
    add_parts,
    assert_same_run,
    assert_same_weights,
    cli,
    column,
    mistakes,
    resume,
    train,
    train_by_cli,
    weights,
)

import regkit

FSDP, SHARDED = "trainer.strategy=fsdp", "trainer.checkpoint_format=sharded"
STOP = "hooks.fault.at={3:SIGTERM}"
LLAMA = (
    "model={_name_:hf,auto:causal-lm,model_type:llama,config:{vocab_size:32,hidden_size:18,"
    "intermediate_size:20,num_hidden_layers:2,num_attention_heads:3,num_key_value_heads:3}}",
    "trainer.fsdp.wrap=LlamaDecoderLayer",
)
T5 = (
    "model={_name_:hf,auto:seq2seq-lm,model_type:t5,config:{vocab_size:32,d_model:8,d_ff:8,"
    "num_layers:1,num_decoder_layers:1,num_heads:2,d_kv:4}}",
    "trainer.fsdp.wrap=T5Block",
    "hooks.start-token=true",
)
LANGUAGE = (
    "data={train:{_name_:tokens,size:30},val:{_name_:tokens,size:5}}",
    *("task=generating", "init=null", "optimizer={_name_:adamw,lr:1e-2,eps:1e-4}"),
    "trainer={steps:6,eval_every:3}",
)


def unsharded(*keys):
    return train(*(key for key in keys if "fsdp" not in key))


@pytest.fixture(autouse=True)
def _sharded(project):
    checks.use_sharded_project()
    shutil.copy(FIXTURES / "language.py", ".")
    config = Path("exp.yaml")
    config.write_text(config.read_text().replace("sharded.py]", "sharded.py, language.py]"))


@pytest.mark.slow
def test_lora_trains_generates_resumes_and_exports():
    keys = *LANGUAGE, *LLAMA, "init={_name_:lora,rank:1,train_also:norm}"
    one, two = unsharded(*keys), train_by_cli(TWO, FSDP, *keys)
    assert_same_weights(one, two, 1e-5)
    assert column(two, "val/generated") == pytest.approx(column(one, "val/generated"))
    for name in ("adapter/adapter_model.safetensors", "hf/model.safetensors"):
        found, expected = (load_file(run.dir / name) for run in (two, one))
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert weights(two).keys() == weights(unsharded(*keys, "init=null", "trainer.steps=0")).keys()
    stopped = train_by_cli(TWO, FSDP, SHARDED, STOP, *keys, expect=143)
    shutil.copytree(stopped.dir, "one")
    cli("resume", stopped.dir)
    assert_same_run(stopped, two)
    assert_same_weights(resume("one", "launcher.processes=1", "trainer.strategy=ddp"), one, 1e-5)


@pytest.mark.on_device
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_merging_adapters_for_the_export_changes_neither_the_model_nor_a_tied_weight(strategy):
    pytest.importorskip("peft")
    tied = (
        "model.config.tie_word_embeddings=true",
        "init={_name_:lora,targets:[q_proj,embed_tokens]}",
    )
    keys = *LANGUAGE, *LLAMA, *tied, "task=causal-lm", "data.test={_name_:tokens,size:5}"
    run = train(*keys, FSDP) if strategy == "fsdp" else unsharded(*keys)
    assert run.summary["test/loss"] == run.summary["val/loss"]
    tokens = torch.stack([(torch.arange(7) * (n + 1) + n) % 31 + 1 for n in range(5)])
    loaded = run.load_model()
    for model in (loaded, run.load_model(6), type(loaded).from_pretrained(run.dir / "hf")):
        loss = model(tokens, labels=tokens).loss.item()
        assert loss == pytest.approx(run.summary["val/loss"], rel=1e-4)


@pytest.mark.on_device(fake=False)
def test_the_preset_compiles_one_block_and_trains_a_tasks_head_and_what_is_thawed_later():
    pytest.importorskip("transformers")
    add_parts(
        """
        from torch._dynamo.utils import counters

        @regkit.Task.register
        class WithHead:
            trains = ("head",)

            def __init__(self):
                self.head = nn.Linear(32, 32)
                torch._dynamo.reset(), counters.clear()

            def step(self, model, batch):
                regkit.log("graphs", counters["stats"]["unique_graphs"])
                model.lm_head.requires_grad_(regkit.progress().step > 1)
                model.model.norm.requires_grad_(regkit.progress().step > 1)
                model.model.embed_tokens.requires_grad_(regkit.progress().step > 1)
                logits = self.head(model(batch[0]).logits)
                return nn.functional.cross_entropy(logits.flatten(0, 1), batch[1].flatten())
        """
    )
    keys = *LANGUAGE, *LLAMA, "model.config.num_hidden_layers=4", "task=with-head", "data.val=null"
    keys += ("trainer={precision:bf16,log_every:1}",)
    large = train(*keys, "trainer=large", "trainer={compile:eager,workers:0}")
    assert 1 <= large.metrics[-1]["graphs"] <= 2  # the first block's input gains a gradient
    expected = column(unsharded(*keys), "train/loss")
    assert column(large, "train/loss") == pytest.approx(expected, rel=5e-3)


def test_a_task_with_a_teacher_keeps_its_own_tensors_on_each_rank():
    add_parts(
        """
        @regkit.Task.register
        class WithBanks:
            def __init__(self, teacher: regkit.Model):
                self.teacher = teacher.requires_grad_(False)
                self.banks = [torch.full((2**17,), float(regkit.dist.rank())) for _ in range(6)]

            def step(self, model, batch):
                regkit.log("banks", str(regkit.dist.gather(float(self.banks[0].mean()))))
                return model(batch[0]).square().mean()
        """
    )
    keys = "task={_name_:with-banks,teacher:stack}", "trainer.steps=1", "data.val=null"
    assert train_by_cli(TWO, FSDP, *keys).metrics[-1]["banks"] == "[0.0, 1.0]"


@pytest.mark.slow
def test_lora_on_a_bfloat16_base_with_the_preset_and_its_predictions():
    keys = *LANGUAGE, *LLAMA, "init=lora", "task=causal-lm", "trainer.precision=bf16"
    large = "trainer=large", "trainer={compile:eager,workers:0}"
    one, two = unsharded(*keys), train_by_cli(TWO, *keys, *large)
    assert two.summary["val/loss"] == pytest.approx(one.summary["val/loss"], rel=1e-3)
    assert two.config["trainer"]["fsdp"]["param_dtype"] == "bf16"
    assert {each.dtype for each in weights(two).values()} == {torch.bfloat16, torch.float32}
    for name, more in {"final": [], "sharded": [TWO, FSDP], "6": [TWO, FSDP]}.items():
        which = f"--checkpoint={6 if name == '6' else 'final'}"
        cli("predict", two.dir, which, *more, "--out", f"{name}.jsonl")
        assert len(Path(f"{name}.jsonl").read_text().splitlines()) == 5


@pytest.mark.parametrize(
    "model",
    [
        ("model=counter", "trainer.fsdp.wrap=Sequential"),
        T5,
        (*LLAMA, "trainer.fsdp.gather_to_generate=false"),
    ],
    ids=["own", "t5", "llama-by-unit"],
)
def test_generation_in_evaluation(model):
    add_parts(
        """
        @regkit.Hook.register
        class StartToken:
            def around_step(self, step):
                step.model.config.decoder_start_token_id = 0
                step.model.generation_config.decoder_start_token_id = 0
                yield
        """
    )
    two = train_by_cli(TWO, FSDP, *LANGUAGE, *model)
    one = unsharded(*LANGUAGE, *model)
    assert len(column(one, "val/generated")) == 2
    assert column(two, "val/generated") == pytest.approx(column(one, "val/generated"))
    assert_same_weights(one, two, 1e-4)


@pytest.mark.slow
def test_a_teacher_is_sharded_and_a_change_to_one_ranks_shard_is_saved():
    add_parts(
        """
        @regkit.Task.register
        class Editing:
            def __init__(self, inner: regkit.Task):
                self.inner, self.teacher = inner, inner.teacher

            def step(self, model, batch):
                if regkit.progress().step == 2:
                    with regkit.weights.gathered(self.teacher.blocks[2], change=True) as block:
                        block.linear.weight.data[-1] = 1
                return self.inner.step(model, batch)
        """
    )
    task = "task={_name_:editing,inner:{_name_:distilling,teacher:stack}}"
    keys = task, "trainer.steps=6", "data.val=null"
    one, two = train(*keys), train_by_cli(TWO, FSDP, *keys)
    assert_same_weights(one, two, 1e-5)
    assert two.summary["total"] == pytest.approx(one.summary["total"])
    assert two.summary["parameters/frozen"] == one.summary["parameters/frozen"]
    assert two.summary["held"] < 0.51 * one.summary["held"]
    stopped = train_by_cli(TWO, FSDP, SHARDED, STOP, *keys, expect=143)
    shutil.copytree(stopped.dir, "whole")
    cli("resume", stopped.dir)
    assert_same_run(stopped, two)
    cli("resume", "whole", "trainer.fsdp.shard_held=false")
    assert_same_weights("whole", two)
    assert regkit.Run("whole").summary["held"] > 0.7 * one.summary["held"]


COUNTING = """
    import collections
    import torch.distributed as distributed
    from torch.utils._python_dispatch import TorchDispatchMode

    @regkit.Hook.register
    class Traffic(TorchDispatchMode):
        '''The elements that a step hands to each large collective, by dtype.'''

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "c10d":
                first = args[0][0] if isinstance(args[0], list) else args[0]
                if first.numel() > 100:
                    self.seen[f"{func.__name__.strip('_')[:6]} {first.dtype}"] += first.numel()
            return func(*args, **(kwargs or {}))

        def around_step(self, step):
            self.seen = collections.Counter()
            with self:
                yield
            if regkit.dist.is_main():
                Path("traffic").write_text(json.dumps(self.seen))
"""


@pytest.mark.parametrize(("reduce", "seen"), [("null", "float32"), ("bf16", "bfloat16")])
def test_weights_are_gathered_in_param_dtype(reduce, seen):
    add_parts(COUNTING)
    keys = "trainer={precision:bf16,steps:3}", "optimizer={_name_:sgd,lr:0.1}"
    dtypes = f"trainer.fsdp={{param_dtype:bf16,reduce_dtype:{reduce}}}"
    two = train_by_cli(TWO, FSDP, *keys, dtypes, "hooks.traffic=true")
    traffic = json.loads(Path("traffic").read_text())
    assert traffic.keys() == {"allgat torch.bfloat16", f"reduce torch.{seen}"}
    assert_same_weights(two, train(*keys), 2e-3)
    assert "needs trainer.precision=bf16" in mistakes(FSDP, dtypes)["trainer.fsdp.param_dtype"]


def test_replicas_are_all_reduced_once_a_step():
    add_parts(COUNTING)
    keys = "trainer={steps:3,batch_size:24}"
    replicated = "launcher.processes=4", FSDP, "trainer.fsdp.shard_over=2"
    four = train_by_cli(*replicated, keys, "hooks.traffic=true")
    sent = json.loads(Path("traffic").read_text())["allred torch.float32"]
    assert sent == pytest.approx(four.summary["parameters/total"] / 2, rel=0.01)
    assert_same_weights(four, one := train(keys), 1e-5)
    assert four.summary["train/grad_norm"] == pytest.approx(one.summary["train/grad_norm"], 1e-4)


@pytest.mark.slow
def test_cpu_offload_on_two_processes():
    checks.check_resumes(FSDP, "trainer.fsdp.cpu_offload=true", SHARDED, others=["hooks.ema=true"])


@pytest.mark.on_device
@pytest.mark.parametrize(
    "keys",
    ["trainer.fsdp.cpu_offload=true", "trainer={precision:bf16,fsdp:{param_dtype:bf16}}"],
)
def test_batch_norm_on_one_process_under(keys):
    tiny = "model={_name_:tiny,norm:true}", "data={train:rows,val:rows}", "task=classification"
    tiny += "init=null", "trainer.steps=5"
    sharded = *tiny, FSDP, "trainer.fsdp.wrap=Sequential", keys
    run = train(*sharded)
    assert_same_weights(run, train(*tiny), 2e-2)
    assert_same_run(run, resume(train(*sharded, STOP)))


@pytest.mark.on_device
def test_a_teacher_and_generation_on_one_process():
    task = "task={_name_:distilling,teacher:stack}", "trainer.steps=3"
    assert_same_weights(train(FSDP, *task), train(*task), 1e-5)
    own = *LANGUAGE, "model=counter", "trainer.fsdp.wrap=Sequential"
    sharded, plain = train(FSDP, *own), train(*own[:-1])
    assert column(sharded, "val/generated") == pytest.approx(column(plain, "val/generated"))


@pytest.mark.slow
def test_no_host_holds_a_whole_pretrained_model_or_teacher():
    """400 MB each. The file's own pages, which the system can drop, do not count."""
    import transformers

    config = transformers.GPT2Config(n_layer=32, n_embd=512, n_head=2, vocab_size=32)
    source = transformers.GPT2LMHeadModel(config).bfloat16()
    source.save_pretrained("source")
    add_parts(
        """
        import threading, psutil
        from transformers import GPT2LMHeadModel

        def private():
            memory = psutil.Process().memory_info()
            return memory.rss - memory.shared

        def watch():
            while True:
                SIZES.append(private())
                time.sleep(0.005)

        SIZES = [private()]
        threading.Thread(target=watch, daemon=True).start()

        @regkit.Task.register
        class Holding:
            def __init__(self, teacher: regkit.Model):
                self.teacher = teacher.requires_grad_(False)

            def step(self, model, batch): ...

        @regkit.Job.register
        def idle(loop, model, task):
            peak = max(regkit.dist.gather(max(SIZES) - SIZES[0]))
            last = [each.transformer.h[-1].mlp.c_fc.weight for each in (model, task.teacher)]
            return {"peak": peak, "prints": list(map(regkit.debug.fingerprint, last))}
        """
    )
    hf = "{_name_:hf,auto:causal-lm,source:source}"
    parts = (
        f"model={hf}",
        f"task={{_name_:holding,teacher:{hf}}}",
        "init=null",
        "job=idle",
        "~optimizer",
        "~scheduler",
    )
    keys = "trainer={steps:0,fsdp:{wrap:GPT2Block}}", "launcher.processes=4"
    run = train_by_cli(FSDP, *parts, *keys)
    assert run.summary["peak"] < 0.9 * run.weights_file.stat().st_size
    expected = regkit.debug.fingerprint(source.transformer.h[-1].mlp.c_fc.weight.float())
    assert run.summary["prints"] == [expected] * 2
