# For a model that has to be sharded over recent GPUs.
strategy: fsdp
precision: bf16
matmul_precision: high
compile_blocks: true
checkpoint_format: sharded
workers: 4
fsdp:
  param_dtype: bf16
  reduce_dtype: fp32
  activation_checkpointing: true
