job: lightning
model: {_target_: lit.Net}
data:
  train: {_name_: lightning-data, module: "${vars.data}", split: train}
  val: {_name_: lightning-data, module: "${vars.data}", split: val}
vars: {data: {_target_: lit.Points}}
trainer: {batch_size: 8}
