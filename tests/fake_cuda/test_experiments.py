"""The shipped experiments on tiny data, LoRA among them, and Lightning."""

import json
import math
import shutil
from pathlib import Path

import pytest
from support import ROOT, assert_same_run, cli, column, resume, train, train_by_cli, write

import regkit

pytestmark = [pytest.mark.fake_cuda, pytest.mark.usefixtures("device")]


def text():
    write("text.txt", "a b c d e f g h i j\n" * 200)
    return ["vars.path=text.txt", "hooks.generate={tokens:3,prompts:[a]}"]


def language_model(kind):
    import tiny_models

    tiny_models.make_source(kind)
    return ["vars.source=./base"]


def lines(records):
    write("lines.jsonl", "\n".join(map(json.dumps, records)))
    return ["vars.path=lines.jsonl", *language_model("llama")]


def chat():
    asked = [{"role": "user", "content": f"{x} {y}"} for x in "bcde" for y in "fghij"]
    return lines({"messages": [each, {"role": "assistant", "content": "b c"}]} for each in asked)


def preferences():
    prompts = [f"{x} {y}" for x in "bcde" for y in "fghij"]
    return lines({"prompt": prompt, "chosen": "b", "rejected": "c d"} for prompt in prompts)


def fashion():
    for prefix, count in (("train", 24), ("t10k", 4)):
        for kind, shape in (("images-idx3", (count, 28, 28)), ("labels-idx1", (count,))):
            header = bytes([0, 0, 8, len(shape)]) + b"".join(n.to_bytes(4) for n in shape)
            Path(f"{prefix}-{kind}-ubyte").write_bytes(header + bytes(math.prod(shape)))
    return ["vars.root=.", "data.train.val_size=8", "data.val.val_size=8"]


def pictures():
    import transformers
    from PIL import Image

    for number in range(20):
        Path(f"pictures/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 20), (number, 0, 0)).save(f"pictures/{number % 2}/{number}.png")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained("base")
    return ["vars={root:pictures,size:16}", "model.source=./base"]


def table():
    write("table.csv", "x,kind\n" + "".join(f"{n / 7},{'ab'[n % 2]}\n" for n in range(40)))
    return ["vars={path:table.csv,target:kind}"]


INPUTS = {
    "chat_finetune": chat,
    "distill": list,
    "dpo": preferences,
    "fashion_cnn": fashion,
    "fashion_mlp": fashion,
    "gan": list,
    "image_finetune": pictures,
    "lora_finetune": lambda: [*text(), *language_model("gpt2")],
    "policy_gradient": list,
    "recurrent": lambda: ["data.val.text.context=16"],
    "quickstart": lambda: ["hooks.generate.tokens=3"],
    "shakespeare_char": text,
    "tabular": table,
}
# The operator of custom_op has a kernel for the CPU alone.
SHIPPED = sorted({file.stem for file in ROOT.glob("experiments/*.yaml")} - {"custom_op"})
SHORT = "trainer={steps:2,epochs:null,batch_size:2,eval_samples:4}", "scheduler=constant"


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_experiment_trains(name):
    run = regkit.run(name, [*INPUTS[name](), *SHORT])
    losses = [value for key, value in run.summary.items() if key.endswith("loss")]
    assert run.step == 2 and losses and all(map(math.isfinite, losses))


def test_lora_resumes_to_the_same_bits_and_predicts():
    keys = *chat(), *SHORT, "trainer.precision=bf16"
    longer = regkit.run("chat_finetune", [*keys, "trainer.steps=3"])
    run = resume(regkit.run("chat_finetune", keys), "trainer.steps=3")
    adapter = "adapter/adapter_model.safetensors"
    assert (run.dir / adapter).read_bytes() == (longer.dir / adapter).read_bytes()
    few = "task.generate={max_new_tokens:3}"
    cli("predict", run.dir, "--input", "lines.jsonl", few, "--out", "out.jsonl")
    assert Path("out.jsonl").read_text().count('"prediction"') == 20


def test_lightning_resumes_to_the_same_bits_and_runs_on_two_ranks():
    shutil.copy(ROOT / "tests/lightning/lit.py", ".")
    shutil.copy(ROOT / "tests/lightning/lit.yaml", "exp.yaml")
    keys = "job.trainer={accelerator:gpu,max_epochs:2}", "model.dropout=0.2"
    stop = "job.trainer.callbacks=[{_target_:lit.Fault,at:7,action:SIGTERM}]"
    stopped = train(*keys, stop)
    assert stopped.step == 7
    assert_same_run(resume(stopped), train(*keys))
    two = train_by_cli(*keys, "job.trainer.devices=2")
    assert two.step == 6 and two.summary["val_loss"] < column(two, "val_loss")[0]
