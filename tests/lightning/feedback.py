"""Modules that change their own data or optimizer as they train. Each has five steps an epoch."""

import copy
import multiprocessing
import random
import re
from collections import deque
from dataclasses import dataclass

import lit
import numpy
import pandas
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)

SAMPLES = list(lit.rows(300, 2))


class Own(lit.Net):
    """Has its own loader, and no validation."""

    reloads = 0
    validation_step = test_step = None

    def train_dataloader(self):
        return DataLoader(lit.rows(40, 0), 8, shuffle=True)


class Samples(Dataset):
    def __init__(self, samples):
        self.samples, self.scale = samples, 1.0

    def __len__(self):
        return min(40, len(self.samples))

    def __getitem__(self, index):
        inputs, label = self.samples[-1 - index]
        return inputs * self.scale, label


class Stream(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return self.generate()


class NewOptimizer(Own):
    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.trainer.optimizers = [torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)]


class SetUpAgain(Own):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.strategy.setup_optimizers(self.trainer)


class Rehearses(Own):
    memory = None

    def on_train_epoch_end(self):
        self.memory = TensorDataset(torch.randn(8, 4), torch.randint(3, (8,)))

    def loss(self, batch):
        return super().loss(batch) + (super().loss(self.memory[:]) if self.memory else 0)


class FillsMemory(Own):
    def __init__(self):
        super().__init__()
        self.memory = Samples(SAMPLES[:254])

    def training_step(self, batch, batch_idx):
        self.memory.samples.append((batch[0][0], batch[1][0]))
        return self.loss(batch) + self.loss(self.memory[min(3, self.global_step)])


class Relabels(Own):
    def setup(self, stage):
        self.rows = Samples([list(each) for each in SAMPLES])

    def train_dataloader(self):
        return DataLoader(self.rows, 8, shuffle=True)

    def on_train_epoch_end(self):
        for row in self.rows.samples:
            row[1] = torch.randint(3, ())


class PseudoLabels(Own):
    """Labels its data with the weights and the attributes that it has when it is asked."""

    reloads, rounds = 2, 0

    def train_dataloader(self):
        self.rounds += 1
        inputs = torch.randn(40, 4) * (self.rounds + self.offset + self.global_step)
        self.rows = Samples(list(zip(inputs, self(inputs).detach().softmax(1), strict=True)))
        return DataLoader(self.rows, 8, shuffle=True)

    def on_train_batch_end(self, *_):
        self.rows.scale *= 0.9


class MakesDataInHook(Own):
    reloads, rows = 1, None

    def on_train_epoch_end(self):
        self.rows = TensorDataset(inputs := torch.randn(40, 4), self(inputs).argmax(1))

    def train_dataloader(self):
        return DataLoader(self.rows or lit.rows(40, 0), 8, shuffle=True)


class Rollouts(Own):
    length = 40

    def play(self):
        for _ in range(40 // self.length):
            inputs = torch.randn(self.length, 4)
            yield from zip(inputs, self(inputs * 2).detach().softmax(1), strict=True)

    def train_dataloader(self):
        return DataLoader(Stream(self.play), 8)


class ShortRollouts(Rollouts):
    length = 20


class Experience(IterableDataset):
    def __init__(self, buffer):
        self.buffer = buffer

    def __iter__(self):
        return (random.choice(self.buffer) for _ in range(40))


class Replays(Own):
    def __init__(self):
        super().__init__()
        self.buffer = deque(SAMPLES[:3], maxlen=6)

    def training_step(self, batch, batch_idx):
        self.buffer.append((torch.randn(4), torch.randint(3, ())))
        return self.loss(batch)

    def train_dataloader(self):
        return DataLoader(Experience(self.buffer), 8)


class Scaled(IterableDataset):
    scale = 1.0

    def __iter__(self):
        return ((inputs * self.scale, label) for inputs, label in SAMPLES[:40])


class Curriculum(Own):
    def train_dataloader(self):
        return DataLoader(Scaled(), 8)

    def on_train_batch_end(self, *_):
        if self.global_step % 5 == 2:
            self.trainer.train_dataloader.dataset.scale *= 2


class Hardest:
    def __init__(self, module):
        self.module = module

    def __len__(self):
        return 40

    def __iter__(self):
        return iter(self.module.errors.argsort(stable=True).tolist())


class Mines(Own):
    def __init__(self):
        super().__init__()
        self.errors = torch.zeros(40)

    def on_train_batch_end(self, *_):
        self.errors += torch.rand(40)

    def train_dataloader(self):
        return DataLoader(lit.rows(40, 0), 8, sampler=Hardest(self))


class Counted(Samples):
    def __getitem__(self, index):
        self.module.offset += 0.001
        return self.samples[index][0] + self.module.offset, self.samples[index][1]


class CountsReads(Own):
    def train_dataloader(self):
        rows = Counted(SAMPLES)
        rows.module = self
        return DataLoader(rows, 8, shuffle=True)


class Lazy(lit.Net):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d())


class SecondIterator(Own):
    def on_train_epoch_start(self):
        self.unlabelled = iter(self.train_dataloader())


class Opaque(Dataset):
    """No checkpoint can hold a match of a pattern."""

    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return SAMPLES[int(self.cache.setdefault(index, re.match(".*", str(index % 256)))[0])]


class Caches(Own):
    def train_dataloader(self):
        return DataLoader(Opaque(), 200, shuffle=True)


class EditsOpaquely(Relabels):
    def on_train_epoch_end(self):
        self.rows.samples[0] = [re.match("", ""), 0]


class WarmsUp(Own):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.param_groups[0]["lr"] = (self.global_step + 1) / 100
        optimizer.step(closure)


class LogsLate(lit.Net):
    def on_validation_epoch_end(self):
        if self.current_epoch >= 2:
            self.log("late", -self.current_epoch)


class Timed(Own):
    def on_train_epoch_end(self):
        timer = next(each for each in self.trainer.callbacks if hasattr(each, "time_elapsed"))
        self.log("before", timer._offset)


class Masked(Samples):
    """Its cache is too large for a checkpoint, and the mask is not."""

    def __init__(self):
        super().__init__(SAMPLES)
        self.images, self.is_there = numpy.zeros((40, 2**19), "f4"), [False] * 40

    def __getitem__(self, index):
        if not self.is_there[index]:
            self.images[index, :4], self.is_there[index] = SAMPLES[index][0], True
        return self.images[index, :4].copy(), SAMPLES[index][1]


class OpensLate(Samples):
    is_open = False

    def __getitem__(self, index):
        if not self.is_open:
            self.file, self.is_open = open("lit.py", "rb"), True  # noqa: SIM115
        self.file.seek(index)
        return SAMPLES[self.file.read(1)[0]]


class DrawsOnce(Samples):
    def __len__(self):
        return 300

    def __getitem__(self, index):
        noise = vars(self).setdefault("noise", {}).setdefault(index, torch.randn(4))
        return SAMPLES[index][0] + noise, SAMPLES[index][1]


@dataclass
class Row:
    inputs: torch.Tensor
    label: int


class Records(Samples):
    def __init__(self):
        super().__init__([Row(inputs, int(label)) for inputs, label in SAMPLES])
        self.epoch = multiprocessing.Value("i", 0)

    def __getitem__(self, index):
        return self.samples[index].inputs + self.epoch.value, self.samples[index].label


class Reads(Own):
    def train_dataloader(self):
        self.rows = self.make()
        return DataLoader(self.rows, len(self.rows) // 5, shuffle=True)


class HasMask(Reads):
    make = Masked


class HasFile(Reads):
    def make(self):
        return OpensLate(SAMPLES)


class HasNoise(Reads):
    def make(self):
        return DrawsOnce(SAMPLES)


class EditsRecords(Reads):
    make = Records

    def on_train_epoch_end(self):
        self.rows.epoch.value += 1
        self.rows.samples[self.current_epoch].label = 0
        self.rows.samples[5].label = (self.rows.samples[5].label + 1) % 3


class Framed(Samples):
    def __init__(self):
        super().__init__(SAMPLES)
        self.frame = pandas.DataFrame({"row": range(40)})

    def __getitem__(self, index):
        return SAMPLES[self.frame["row"].iloc[index]]


class EditsFrame(Reads):
    make = Framed

    def on_train_epoch_end(self):
        self.rows.frame.loc[0, "row"] += 1


class ShufflesFrame(Own):
    reloads = 1

    def setup(self, stage):
        self.rows = Framed()

    def train_dataloader(self):
        self.rows.frame = self.rows.frame.sample(frac=1)
        return DataLoader(self.rows, 8)


class InPlace(IterableDataset):
    def __init__(self):
        self.samples = SAMPLES[:40]

    def __iter__(self):
        random.shuffle(self.samples)
        return iter(self.samples)


class ShufflesInWorker(Own):
    def train_dataloader(self):
        return DataLoader(InPlace(), 8, num_workers=1, persistent_workers=True)


class SharesMemory(Own):
    def __init__(self):
        super().__init__()
        self.target = {id(self): copy.deepcopy(self.head).requires_grad_(False)}

    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.head.weight.data = self.target[id(self)].weight.data

    def loss(self, batch):
        return super().loss(batch) * (1 + self.target[id(self)].weight.abs().sum())


class Shifted(lit.Data):
    """Fits a value to the training data, and sets up only the stage that it is asked for."""

    shift = 0.0

    def setup(self, stage):
        if stage == "fit":
            super().setup(stage)
            self.shift = float(self.rows.tensors[0].max())

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] - self.shift, batch[1]

    def test_dataloader(self):
        return DataLoader(lit.rows(11, 1), 4, sampler=SubsetRandomSampler([9, 2, 7]))


class SavesShift(Shifted):
    def train_dataloader(self):
        self.shift += 1
        return super().train_dataloader()

    def state_dict(self):
        return {"shift": self.shift}

    def load_state_dict(self, state):
        self.shift = state["shift"]


class LogsBoth(lit.Net):
    def validation_step(self, batch, batch_idx):
        self.log("score", -abs(self.current_epoch - 1.0), on_step=True, on_epoch=True)
