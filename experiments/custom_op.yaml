# Trains compiled through an operator that custom_op.py defines with torch.library.custom_op.
# Inductor needs a C++ compiler; trainer.compile=aot_eager does not.
plugins: [custom_op.py]
data:
  train: {_name_: wave, size: 4096}
  val: {_name_: wave, size: 512, seed: 1}
model: snake-net
task: regression
optimizer: {lr: 2e-2}
scheduler: cosine
trainer:
  steps: 600
  batch_size: 128
  log_every: 100
  eval_every: 200
  compile: true
  device: cpu  # the operator has no other kernel
