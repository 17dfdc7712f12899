# A small student learns to imitate a frozen teacher that the task holds. The parts are in
# distill.py. This teacher is random; for a trained one, give it the trained model's arguments and
# task.teacher._init_={_name_: from-run, run: RUN}.
plugins: [distill.py]
data:
  train: {_name_: noise, size: 50_000}
  val: {_name_: noise, size: 2_000, seed: 1}
model: {_name_: mlp, inputs: {_from_: data.train.features}, hidden: [64], outputs: 10}
task:
  _name_: distill
  teacher:
    _name_: mlp
    inputs: {_from_: data.train.features}
    hidden: [512]
    outputs: 10
    dropout: 0.5  # never active: a held module stays in eval mode
    _init_: kaiming-normal
optimizer: {lr: 1e-2}
scheduler: cosine
trainer: {steps: 2000, batch_size: 128, log_every: 250, eval_every: 500}
