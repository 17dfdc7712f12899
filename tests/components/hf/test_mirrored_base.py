"""LoRA on a base that comes from a mirror."""

import json
from pathlib import Path

import tiny_models
from support import assert_same_weights, resume, write

import regkit


def test_adapters_keep_their_base_when_that_goes_on(monkeypatch):
    tiny_models.make_source("llama", "tiny")
    write("text.txt", "a b c d e f g h i j " * 40)
    config = {
        "model": {"_name_": "hf", "source": "./tiny", "auto": "causal-lm"},
        "data": {"train": {"_name_": "tokenized-text", "path": "text.txt", "context": 8}},
        "task": "causal-lm",
        "trainer": {"steps": 2, "batch_size": 2, "threads": 1},
    }
    config["data"]["train"]["tokenizer"] = "./tiny"
    url = f"file://{Path.cwd()}/copy"
    base = regkit.run(config | {"mirror": url}, out="base")
    weights = (base.dir / "hf/model.safetensors").read_bytes()
    tuning = config | {"init": [{"_name_": "pretrained", "source": url}, "lora"]}
    whole = regkit.run(tuning)
    stopped = regkit.run(tuning, ["trainer.max_time=0.001s"])
    resume(base, "trainer.steps=4")
    regkit.run(tuning)
    named = json.loads((whole.dir / "adapter/adapter_config.json").read_text())
    assert Path(named["base_model_name_or_path"], "model.safetensors").read_bytes() == weights
    monkeypatch.setenv("REGKIT_CACHE", str(Path("another machine").resolve()))
    assert_same_weights(resume(stopped, "trainer.max_time=null"), whole)
