# A small GPT learns the English of CPython's own help pages, character by character.
data:
  train: {_name_: python-docs, split: train, context: "${model.context}"}
  val: {_name_: python-docs, split: val, context: "${model.context}"}
model:
  _name_: gpt
  vocab_size: {_from_: data.train.vocab_size}
  context: 32
  layers: 2
  heads: 4
  width: 96
task: causal-lm
optimizer: {_name_: adamw, lr: 5e-3}
scheduler: {_name_: cosine, warmup_steps: 50}
hooks:
  generate: {prompts: ["The function "], tokens: 240, temperature: 0.6, every_eval: false}
trainer: {steps: 1000, batch_size: 24, clip_grad_norm: 1.0, log_every: 25, eval_every: 200, eval_batch_size: 128}
