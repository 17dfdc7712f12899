data: {train: work.py:Pairs}
model: work.py:network
task: classification
optimizer: {_name_: sgd, lr: 0.01, momentum: 0.9}
trainer: {steps: 3, batch_size: 32, device: cpu}
