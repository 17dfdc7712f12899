# Fine-tunes SmolLM2 on conversations with LoRA: regkit run chat_finetune vars.path=FILE
# Each line of FILE is like {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", ...}]}.
# It needs the `hf` extra. `regkit predict RUN --out answers.jsonl` then generates answers.
vars:
  path: ???
  source: HuggingFaceTB/SmolLM2-135M-Instruct
  context: 1024
data:
  train:
    _name_: chat
    path: ${vars.path}
    tokenizer: ${vars.source}
    context: ${vars.context}
    field: messages
    chat_template: null
    template_options: null
    train_on: assistant
    too_long: refuse
    split: train
    packing: true
  val:
    _name_: chat
    path: ${vars.path}
    tokenizer: ${vars.source}
    context: ${vars.context}
    field: ${data.train.field}
    chat_template: ${data.train.chat_template}
    template_options: ${data.train.template_options}
    train_on: ${data.train.train_on}
    too_long: ${data.train.too_long}
    split: val
model: {_name_: hf, source: "${vars.source}", auto: causal-lm}
init: {_name_: lora, rank: 8, targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]}
task: causal-lm
optimizer: {_name_: adamw, lr: 3e-4}
scheduler: cosine
trainer: {epochs: 3, batch_size: 2, micro_batch_size: 1, clip_grad_norm: 1.0, log_every: 1}
