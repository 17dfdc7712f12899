# A new head on a frozen ResNet-50, for images in DIR/CLASS/: regkit run image_finetune vars.root=DIR
# It needs the extras hf and vision. To train the backbone too, add: init=null optimizer.lr=1e-4
vars:
  root: ???
  size: 224
data:
  train:
    _name_: image-folder
    root: ${vars.root}
    split: train
    val_fraction: 0.2
    transform: [flip, {_name_: imagenet, size: "${vars.size}", train: true}]
  val:
    _name_: image-folder
    root: ${vars.root}
    split: val
    val_fraction: ${data.train.val_fraction}
    transform: {_name_: imagenet, size: "${vars.size}"}
model:
  _name_: hf
  source: microsoft/resnet-50
  auto: image-classification
  classes: {_from_: data.train.classes}
init: {_name_: freeze, exceptions: [{match: classifier}]}
task: classification
optimizer: {_name_: adamw, lr: 3e-3}
scheduler: cosine
trainer: {epochs: 5, batch_size: 32, keep_best: val/accuracy}
