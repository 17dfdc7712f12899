# Fine-tunes distilgpt2 on a text file with LoRA: regkit run lora_finetune vars.path=FILE
# It needs the `hf` extra. The run's hf/ folder then loads with from_pretrained.
vars:
  path: ???
  source: distilbert/distilgpt2
data:
  train: {_name_: tokenized-text, path: "${vars.path}", tokenizer: "${vars.source}", context: 128, split: train}
  val: {_name_: tokenized-text, path: "${vars.path}", tokenizer: "${vars.source}", context: 128, split: val}
model: {_name_: hf, source: "${vars.source}", auto: causal-lm}
init: {_name_: lora, rank: 8, targets: [c_attn, c_proj, c_fc]}
task: causal-lm
optimizer: {_name_: adamw, lr: 1e-3}
scheduler: {_name_: cosine, warmup_steps: 5}
hooks:
  generate: {tokens: 40, every_eval: false}
trainer: {steps: 60, batch_size: 4, clip_grad_norm: 1.0, eval_every: 20, eval_samples: 32}
