# A few steps through every part of the loop, with loading in the process that a debugger sees.
steps: 10
epochs: null
tokens: null
workers: 0
compile: false
log_every: 1
eval_every: 5
eval_samples: 64
checkpoint_every: 5
check_schedule: false
