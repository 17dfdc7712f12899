# Direct preference optimization with LoRA: regkit run dpo vars.path=FILE
# Each line of FILE has three texts: {"prompt": ..., "chosen": ..., "rejected": ...}.
# It needs the `hf` extra. The parts are in dpo.py.
plugins: [dpo.py]
vars:
  path: ???
  source: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {_name_: preferences, path: "${vars.path}", tokenizer: "${vars.source}", split: train}
  val: {_name_: preferences, path: "${vars.path}", tokenizer: "${vars.source}", split: val}
model: {_name_: hf, source: "${vars.source}", auto: causal-lm}
init: {_name_: lora, rank: 8, targets: [q_proj, k_proj, v_proj, o_proj]}
task:
  _name_: dpo
  beta: 0.1
  reference: {_name_: hf, source: "${vars.source}", auto: causal-lm, _init_: freeze}
optimizer: {_name_: adamw, lr: 1e-4}
scheduler: cosine
trainer: {epochs: 1, batch_size: 8, micro_batch_size: 2, clip_grad_norm: 1.0, log_every: 1}
