# Fashion-MNIST. With vars.root=DIR it reads the four IDX files from there; otherwise it downloads.
# While choosing settings, leave the test set out: data.test=null.
vars:
  root: null
data:
  train: {_name_: fashion-mnist, root: "${vars.root}", split: train, val_size: 5000}
  val: {_name_: fashion-mnist, root: "${vars.root}", split: val, val_size: 5000}
  test: {_name_: fashion-mnist, root: "${vars.root}", split: test}
model:
  _name_: cnn
  shape: {_from_: data.train.shape}
  channels: [32, 64]
  hidden: 256
  outputs: {_from_: data.train.num_classes}
  batch_norm: true
  dropout: 0.25
task: classification
optimizer: {_name_: adamw, lr: 2e-3, weight_decay: 0.05}
scheduler: {_name_: cosine, warmup_steps: 200}
trainer: {epochs: 8, batch_size: 128, log_every: 100, eval_batch_size: 250, keep_best: val/accuracy}
