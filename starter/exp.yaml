# yaml-language-server: $schema=exp.schema.json
# After adding a part or an argument: regkit schema exp.yaml > exp.schema.json
# regkit run exp.yaml [KEY=VALUE ...]; `regkit check exp.yaml` shows every key and default.
plugins: [parts.py]
seed: 0
data:
  train: {_name_: spirals, size: 2000}
  val: {_name_: spirals, size: 500, seed: 1, jitter: 0}
model: {_name_: small-net, width: 64, classes: {_from_: data.train.arms}}
task: classification
optimizer: {_name_: adamw, lr: 1e-2}
scheduler: {_name_: cosine, warmup_steps: 20}
hooks:
  weight-norm: true
  nan-guard: true
trainer:
  steps: 400
  batch_size: 64
  micro_batch_size: 16
  exact: true  # the same bits on 1 to 4 processes: launcher.processes=3
  log_every: 20
  eval_every: 100
