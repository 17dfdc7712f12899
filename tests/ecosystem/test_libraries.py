"""Each job in jobs.py against a hand-written loop, with workers, resumed, and on two processes."""

import functools
import itertools
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import h5py
import numpy
import pytest
import torch
import webdataset
from PIL import Image
from schedulefree import AdamWScheduleFree
from support import (
    assert_same_run,
    assert_same_weights,
    cli,
    resume,
    train,
    train_by_cli,
    weights,
    write,
)
from timm.scheduler import CosineLRScheduler
from torch.nn import functional

import regkit
from regkit.runtime.seeding import seed_all

STEPS, MICRO = 12, 4
STOPS = "hooks.fault.at={3:SIGTERM,8:SIGTERM}"
CONFIG = f"""
    plugins: [parts.py, jobs.py]
    model: net
    data: {{train: table, val: table, may_overlap: true}}
    task: classification
    optimizer: {{_name_: "torch.optim:AdamW", lr: 0.01}}
    scheduler: constant
    hooks: {{journal: true}}
    trainer:
      {{steps: {STEPS}, batch_size: {2 * MICRO}, micro_batch_size: {MICRO}, eval_every: 5,
       threads: 1, device: cpu}}
"""


@pytest.fixture(autouse=True)
def _files(project):
    shutil.copy(Path(__file__).with_name("jobs.py"), project)
    write("exp.yaml", CONFIG)
    generator = numpy.random.default_rng(0)
    rows = generator.standard_normal((40, 4), dtype=numpy.float32)
    labels = rows[:, :3].argmax(1)
    with h5py.File("rows.h5", "w") as file:
        file.create_dataset("rows", data=rows, chunks=(4, 4), compression="gzip")
        file["labels"] = labels
    pairs = list(zip(rows, labels.tolist(), strict=True))
    write("rows.jsonl", "\n".join(json.dumps({"row": r.tolist(), "label": y}) for r, y in pairs))
    Path("shards").mkdir()
    with webdataset.ShardWriter("shards/%d.tar", maxcount=10, verbose=0) as shards:
        for number, (row, label) in enumerate(pairs):
            shards.write({"__key__": str(number), "row.npy": row, "cls": label})
            picture = Path(f"pictures/{label}/{number}.png")
            picture.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generator.integers(256, size=(40, 40, 3), dtype="uint8")).save(picture)


def on_pairs(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


@dataclass
class Job:
    keys: list[str] = field(default_factory=list)
    loss: object = on_pairs
    optimizer: object = functools.partial(torch.optim.AdamW, fused=True)  # as regkit builds it
    scheduler: object = None
    has_own_buffers: bool = False
    """Each rank updates them alone, so two processes end elsewhere than one."""


def data(train, val=None):
    return f"data={{train:{train},val:{val or train}}}"


PICTURES = data(
    *(f"{{_name_:pictures,root:pictures,train:{is_on}}}" for is_on in ("true", "false"))
)
COSINE = {"t_initial": STEPS, "warmup_t": 3, "warmup_lr_init": 0.001}
TIMMS = ",".join(f"{name}:{value}" for name, value in COSINE.items())


def streamed(shuffle):
    return Job(
        [data(f"{{_name_:streamed,path:rows.jsonl,shuffle:{shuffle}}}"), "task=by-column"],
        lambda model, batch: on_pairs(model, (batch["row"], batch["label"])),
    )


JOBS = {
    "torchvision": Job(
        [PICTURES, "model={_name_:'torchvision.models:shufflenet_v2_x0_5',num_classes:3}"],
        has_own_buffers=True,
    ),
    "timm": Job(
        [
            PICTURES,
            "model={_name_:'timm:create_model',model_name:test_vit,num_classes:3,img_size:32}",
            f"scheduler={{_name_:'timm.scheduler:CosineLRScheduler',{TIMMS}}}",
        ],
        scheduler=lambda optimizer: CosineLRScheduler(optimizer, **COSINE),
    ),
    "geometric": Job(
        [data("graphs"), "model=gcn", "task=graph-classification"],
        lambda model, g: functional.cross_entropy(model(g.x, g.edge_index, g.batch), g.y),
    ),
    "webdataset": Job([data("{_name_:shards,root:shards}")]),
    "webdataset-shuffled": Job([data("{_name_:shards,root:shards,shuffle:16}")]),
    "h5py": Job([data("{_name_:hdf5,path:rows.h5}")]),
    "h5py-lazy": Job([data("{_name_:hdf5,path:rows.h5,lazy:true}")]),
    "datasets": streamed(0),
    "datasets-shuffled": streamed(16),
    "schedulefree": Job(
        ["optimizer={_name_:'schedulefree:AdamWScheduleFree',lr:0.01}"], optimizer=AdamWScheduleFree
    ),
    "loralib": Job(["model=with-loralib"]),
    "spectral-norm": Job(["model=with-spectral-norm"], has_own_buffers=True),
    "lstm": Job([data("sequences"), "model=recurrent"]),
}


def made(kind, config):
    return kind.load(config["_name_"], **{k: v for k, v in config.items() if k != "_name_"})


def passes(stream):
    for epoch in itertools.count():
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(epoch)
        yield from stream


def micro_batches(run):
    """The library's own samples. Of regkit it takes only their order, and the seed of each."""
    dataset = made(regkit.Dataset, run.config["data"]["train"])
    collate = getattr(dataset, "collate", torch.utils.data.default_collate)
    order = itertools.chain.from_iterable(json.loads((run.dir / "samples.json").read_text()))
    is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
    samples = passes(dataset) if is_stream else (dataset[index] for index in order)
    for step, position in itertools.product(range(STEPS), range(2)):
        seed_all(None, 0, "load", "train", step, position)
        yield collate(list(itertools.islice(samples, MICRO)))


def by_hand(job, run):
    """The weights to export, and their validation loss."""
    model = made(regkit.Model, run.config["model"])
    model.load_state_dict(weights(train(*job.keys, "trainer.steps=0")))
    optimizer = job.optimizer(model.parameters(), lr=0.01)
    scheduler, batches = job.scheduler and job.scheduler(optimizer), micro_batches(run)
    has_modes = hasattr(optimizer, "train")
    if has_modes:
        optimizer.train()
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        for batch in itertools.islice(batches, 2):
            (job.loss(model, batch) / 2).backward()
        optimizer.step()
        if scheduler:
            scheduler.step(step)
    if has_modes:
        optimizer.eval()
    trained = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    held_out = made(regkit.Dataset, run.config["data"]["val"])
    collate = getattr(held_out, "collate", torch.utils.data.default_collate)
    return trained, job.loss(model.eval(), collate(list(held_out))).item()


@pytest.mark.parametrize("name", JOBS)
def test_job(name):
    job = JOBS[name]
    run = train(*job.keys)
    trained, loss = by_hand(job, run)
    torch.testing.assert_close(weights(run), trained)
    assert run.summary["val/loss"] == pytest.approx(loss, rel=1e-4)

    assert_same_run(run, train(*job.keys, "trainer.workers=2"))
    for workers in (0, 2):
        assert_same_run(run, resume(resume(train(*job.keys, f"trainer.workers={workers}", STOPS))))

    two = train_by_cli(*job.keys, "launcher.processes=2", "trainer.workers=1")
    if job.has_own_buffers:
        stopped = train_by_cli(
            *job.keys, "launcher.processes=2", "hooks.fault.at={8:SIGTERM}", expect=143
        )
        cli("resume", stopped.dir)
        assert_same_run(two, stopped)
    else:
        assert_same_weights(run, two)
        assert two.summary["val/loss"] == pytest.approx(loss, rel=1e-4)


def test_a_loralib_export_is_not_merged_twice():
    run = train("model=with-loralib")
    loss = on_pairs(run.load_model(), regkit.Dataset.load("table").tensors)
    assert loss.item() == pytest.approx(run.summary["val/loss"])


def test_webdataset_splits_its_shards_over_the_workers():
    stream = "{_name_:shards,root:shards,shuffle:8,splits:true}"
    keys = data(stream, "null"), "task=recording", "trainer={workers:2,steps:10,batch_size:4}"
    run = train(*keys)
    assert len(set(Path("seen").read_text().split())) == 40
    assert_same_run(run, resume(resume(train(*keys, STOPS))))


def test_webdatasets_unseeded_shuffle_is_refused_where_it_would_lose_samples():
    stream = data("{_name_:shards,root:shards,shuffle:16,seed:null}", "null")
    with pytest.raises(regkit.UserError, match="other samples in each loader worker"):
        train(stream, "trainer.workers=2")
    with pytest.raises(regkit.UserError, match="other samples than it did before"):
        resume(train(stream, STOPS))


def test_fp8_through_accelerate_and_torchao():
    keys = "model={_name_:mlp,inputs:4,hidden:[16,16],outputs:3}", "trainer.strategy=accelerate"
    fp8 = *keys, "trainer.accelerate.fp8={emulate:true}"
    run, plain = train(*fp8), train(*keys)
    gap = max((each - weights(plain)[name]).abs().max() for name, each in weights(run).items())
    assert 1e-4 < gap < 0.2
    assert_same_run(run, resume(resume(train(*fp8, STOPS))))
    with pytest.raises(regkit.UserError, match="No layer can run in fp8"):
        train(*fp8, "model.hidden=[8]")
