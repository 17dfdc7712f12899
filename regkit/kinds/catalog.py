"""The built-in parts, by name. Looking one up imports that one."""

from regkit.kinds import contracts as kinds
from regkit.registry.mixin import RegistryMixin, find_entry
from regkit.registry.names import display_name

_TORCH_OPTIMIZERS = (
    *("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD"),
    *("LBFGS", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
)
_TORCH_SCHEDULERS = (
    *("ConstantLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "CyclicLR"),
    *("ExponentialLR", "LambdaLR", "LinearLR", "MultiStepLR", "MultiplicativeLR", "OneCycleLR"),
    *("PolynomialLR", "StepLR"),
)
_OWN: dict[type[RegistryMixin], dict[str, str]] = {
    kinds.Dataset: {
        "arrays": "components.datasets.arrays:Arrays",
        "chat": "components.hf.chat:Chat",
        "csv": "components.tables.dataset:Csv",
        "fashion-mnist": "components.datasets.mnist:FashionMnist",
        "completions": "components.hf.text_files:Completions",
        "hf-dataset": "components.hf.library:hf_dataset",
        "tokenized-text": "components.hf.text_files:TokenizedText",
        "image-folder": "components.images.folder:ImageFolder",
        "kfold": "components.datasets.kfold:KFold",
        "lightning-data": "components.lightning.data:lightning_data",
        "mixture": "components.datasets.mixture:Mixture",
        "mnist": "components.datasets.mnist:Mnist",
        "python-docs": "components.datasets.text:PythonDocs",
        "text": "components.datasets.text:Text",
        "text-pairs": "components.hf.text_pairs:TextPairs",
        "tokens": "components.datasets.tokens:Tokens",
    },
    kinds.Sampler: {
        "balanced": "components.samplers:Balanced",
        "bucketed": "components.samplers:Bucketed",
        "in-order": "components.samplers:InOrder",
        "shuffle": "components.samplers:Shuffle",
    },
    kinds.Transform: {
        "bounded-resize": "components.images.geometry:BoundedResize",
        "center-crop": "components.images.geometry:CenterCrop",
        "clip": "components.images.presets:Clip",
        "compose": "components.images.compose:Compose",
        "document-noise": "components.images.document_noise:DocumentNoise",
        "flip": "components.images.geometry:Flip",
        "imagenet": "components.images.presets:Imagenet",
        "random-resized-crop": "components.images.geometry:RandomResizedCrop",
        "resize": "components.images.geometry:Resize",
        "siglip": "components.images.presets:Siglip",
        "split-image": "components.images.tiling:SplitImage",
        "to-rgb": "components.images.values:ToRgb",
        "to-tensor": "components.images.values:ToTensor",
        "vit": "components.images.presets:Vit",
    },
    kinds.Model: {
        "cnn": "components.models.cnn:CNN",
        "gpt": "components.models.gpt:GPT",
        "hf": "components.hf.model:hf",
        "mlp": "components.models.mlp:MLP",
    },
    kinds.InitScheme: {
        "constant": "components.init_schemes:Constant",
        "freeze": "components.transfer:Freeze",
        "lora": "components.lora:Lora",
        "pretrained": "components.transfer:Pretrained",
        "gpt2": "components.init_schemes:GPT2",
        "kaiming-normal": "components.init_schemes:KaimingNormal",
        "kaiming-uniform": "components.init_schemes:KaimingUniform",
        "normal": "components.init_schemes:Normal",
        "orthogonal": "components.init_schemes:Orthogonal",
        "rules": "components.init_schemes:Rules",
        "truncated-normal": "components.init_schemes:TruncatedNormal",
        "uniform": "components.init_schemes:Uniform",
        "xavier-normal": "components.init_schemes:XavierNormal",
        "xavier-uniform": "components.init_schemes:XavierUniform",
    },
    kinds.Task: {
        "causal-lm": "components.language_tasks:CausalLM",
        "classification": "components.tasks:Classification",
        "hf": "components.language_tasks:OwnLoss",
        "regression": "components.tasks:Regression",
        "seq2seq": "components.language_tasks:Seq2Seq",
    },
    kinds.Optimizer: {"muon": "components.muon:Muon"},
    kinds.Scheduler: {
        "chained-scheduler": "components.schedulers:chained",
        "constant": "components.schedulers:Constant",
        "cosine": "components.schedulers:Cosine",
        "linear": "components.schedulers:Linear",
        "sequential-lr": "components.schedulers:sequential",
        "wsd": "components.schedulers:WarmupStableDecay",
    },
    kinds.Hook: {
        "early-stop": "components.hooks.early_stop:EarlyStop",
        "ema": "components.hooks.ema:EMA",
        "generate": "components.hooks.generate:Generate",
        "nan-guard": "components.hooks.nan_guard:NanGuard",
        "watchdog": "components.hooks.watchdog:Watchdog",
        "gpu-idle-check": "components.hooks.gpu_idle_check:GpuIdleCheck",
        "sync-check": "components.hooks.sync_check:SyncCheck",
        "tensor-stats": "components.hooks.tensor_stats:TensorStats",
    },
    kinds.Profiler: {
        "memory": "components.profilers.memory:Memory",
        "throughput": "components.profilers.throughput:Throughput",
        "torch": "components.profilers.traces:Traces",
    },
    kinds.Logger: {
        "console": "components.loggers.console:Console",
        "jsonl": "components.loggers.jsonl:JsonLines",
        "mlflow": "components.loggers.mlflow:MLflow",
        "tensorboard": "components.loggers.tensorboard:TensorBoard",
        "wandb": "components.loggers.wandb:Wandb",
    },
    kinds.Launcher: {
        "elastic": "launchers.elastic:Elastic",
        "local": "launchers.local:Local",
        "slurm": "launchers.slurm:Slurm",
        "xla": "launchers.local:Xla",
    },
    kinds.Job: {
        "evaluate": "components.jobs:evaluate",
        "lightning": "components.lightning.job:lightning",
        "lightning-evaluate": "components.lightning.job:lightning_evaluate",
        "train": "components.jobs:train",
    },
    kinds.Strategies: {
        "accelerate": "engine.strategies.accelerate:Accelerate",
        "ddp": "engine.strategies.ddp:DDP",
        "deepspeed": "engine.strategies.deepspeed:DeepSpeed",
        "fsdp": "engine.strategies.fsdp:FSDP",
    },
}

for _kind, _references in _OWN.items():
    for _name, _reference in _references.items():
        _kind.register_lazy(_name, f"regkit.{_reference}")
for _name in _TORCH_OPTIMIZERS:
    kinds.Optimizer.register_lazy(_name.lower(), f"torch.optim:{_name}")
kinds.Optimizer.register_lazy("sparse-adam", "torch.optim:SparseAdam")
for _name in _TORCH_SCHEDULERS:
    kinds.Scheduler.register_lazy(display_name(_name), f"torch.optim.lr_scheduler:{_name}")
kinds.Scheduler.register_lazy(
    "reduce-on-plateau", "regkit.components.schedulers:ReduceOnPlateau", "reduce-lr-on-plateau"
)
kinds.Transform.register_lazy("normalize", "regkit.components.images.values:Normalize", "normalise")
for _kind in _OWN:
    for _name in _kind.registered_names():
        find_entry(_kind, _name).is_built_in = True
