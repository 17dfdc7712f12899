# An MLP on a CSV file: regkit run tabular vars.path=FILE vars.target=COLUMN
# For regression, add: task=regression model.outputs=1 data.train.scale_target=true
vars:
  path: ???
  target: ???
data:
  train:
    _name_: csv
    path: ${vars.path}
    target: ${vars.target}
    split: train
    val_fraction: 0.2
    decimal: null
    encoding: null
    delimiter: null
    header: true
  # The same file, read the same way. What data.train says of the columns arrives through `fitted`.
  val:
    _name_: csv
    path: ${data.train.path}
    target: ${data.train.target}
    split: val
    val_fraction: ${data.train.val_fraction}
    decimal: ${data.train.decimal}
    encoding: ${data.train.encoding}
    delimiter: ${data.train.delimiter}
    header: ${data.train.header}
    fitted: {_from_: data.train.fitted}
model:
  _name_: mlp
  inputs: {_from_: data.train.num_features}
  outputs: {_from_: data.train.num_classes}
  hidden: [128, 64]
  dropout: 0.1
task: classification
optimizer: {_name_: adamw, lr: 3e-3}
scheduler: cosine
trainer: {steps: 1000, batch_size: 64, log_every: 100, eval_every: 100}
