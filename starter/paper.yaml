# yaml-language-server: $schema=paper.schema.json
# regkit study paper.yaml --jobs 2. Does pretraining on three arms help with few samples of more?
stages:
  pretrain:
    experiment: exp.yaml
    sweep: {seed: [0, 1, 2]}
  finetune:
    experiment: exp.yaml
    after: pretrain
    set:
      seed: ${after.config.seed}
      trainer.steps: 200
      data.train.size: 150
      data.val.arms: ${data.train.arms}
      data.test: {_name_: spirals, arms: "${data.train.arms}", size: 500, seed: 2, jitter: 0}
    cases:
      scratch: {}
      pretrained: {init: {_name_: pretrained, source: "${after.dir}"}}
    sweep: {data.train.arms: [4, 5], optimizer.lr: [3e-3, 3e-2]}
tables:
  main: {stage: finetune, rows: case, columns: data.train.arms, metric: test/accuracy}
