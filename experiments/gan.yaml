# A job with an algorithm of its own: a GAN learns eight blobs on a ring. The parts are in gan.py.
plugins: [gan.py]
data:
  train: ring
model: {_name_: mlp, inputs: "${job.noise}", hidden: [128, 128], outputs: 2}  # the generator
job:
  _name_: gan
  noise: 16
  discriminator: {_name_: mlp, inputs: 2, hidden: [128, 128], outputs: 1}
  generator_optimizer: {_name_: adam, lr: 1e-3, betas: [0.5, 0.999]}
  discriminator_optimizer: {_name_: adam, lr: 2e-3, betas: [0.5, 0.999]}
scheduler: linear
trainer: {steps: 3000, batch_size: 256, log_every: 250}
