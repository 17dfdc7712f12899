model: {_target_: lit.Net}
job:
  _name_: lightning
  datamodule: {_target_: lit.Data}
  trainer: {max_epochs: 4, accelerator: cpu, log_every_n_steps: 1}
trainer: {threads: 1}
