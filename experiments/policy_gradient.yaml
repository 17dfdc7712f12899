# A policy learns to balance a pole. It needs `pip install gymnasium`. The job is in policy_gradient.py.
plugins: [policy_gradient.py]
job: {_name_: reinforce, environment: CartPole-v1}
model: {_name_: mlp, inputs: 4, hidden: [64], outputs: 2}
optimizer: {_name_: adam, lr: 1e-2}
scheduler: linear
trainer: {steps: 80, batch_size: 8, micro_batch_size: 1}  # eight episodes for each update
