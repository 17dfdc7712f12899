# nanoGPT's CPU recipe. Run it with vars.path=FILE; the text is at
# https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
vars:
  path: ???
data:
  train: {_name_: text, path: "${vars.path}", split: train, context: "${model.context}"}
  val: {_name_: text, path: "${vars.path}", split: val, context: "${model.context}"}
model:
  _name_: gpt
  vocab_size: {_from_: data.train.vocab_size}
  context: 64
  layers: 4
  heads: 4
  width: 128
task: causal-lm
optimizer:
  _name_: adamw
  lr: 1e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
  groups:
    - {type: LayerNorm, weight_decay: 0}
scheduler: {_name_: cosine, warmup_steps: 100, min_lr: 1e-4}
hooks:
  generate: {prompts: ["ROMEO:\n"], every_eval: false}
trainer:
  steps: 2000
  batch_size: 12
  clip_grad_norm: 1.0
  log_every: 50
  eval_every: 500
  eval_batch_size: 64
