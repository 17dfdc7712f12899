# Applies wherever an experiment names nothing of its own. The defaults of arguments, the
# trainer's too, are in the signatures: `regkit check` prints them all.
job: train
data:
  sampler: shuffle
optimizer: adamw
scheduler: constant
launcher: local
loggers:
  console: true
  jsonl: true
