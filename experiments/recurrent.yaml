# A GRU learns English with truncated backpropagation through time. The parts are in recurrent.py.
plugins: [recurrent.py]
data:
  train: {_name_: end-to-end, text: {_name_: python-docs, context: 32, split: train}}
  val: {_name_: end-to-end, text: {_name_: python-docs, context: 512, split: val}}
  sampler: in-order
model: {_name_: recurrent, vocab_size: {_from_: data.train.vocab_size}}
task: carried-state
optimizer: {_name_: adamw, lr: 1e-2}
scheduler: cosine
trainer: {steps: 800, batch_size: 32, clip_grad_norm: 1.0, log_every: 50}
