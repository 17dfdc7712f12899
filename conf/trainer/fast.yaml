# For a recent GPU.
precision: bf16
compile: true
workers: 4
