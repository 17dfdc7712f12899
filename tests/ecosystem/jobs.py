"""Small jobs, written as each library's users write them."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

import regkit

SIZE = 40


def points():
    rows = torch.randn(SIZE, 4, generator=torch.Generator().manual_seed(0))
    return rows, rows[:, :3].argmax(1)


@regkit.Dataset.register
def table():
    return torch.utils.data.TensorDataset(*points())


@regkit.Model.register
def net():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


@regkit.Dataset.register
def pictures(root: Path, train: bool):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    augment = [v2.RandomResizedCrop(32), v2.RandomHorizontalFlip(), v2.RandAugment()]
    finish = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    folder = ImageFolder(root, v2.Compose([*(augment if train else [v2.Resize(32)]), *finish]))
    if train:
        mix = v2.RandomChoice([v2.MixUp(num_classes=3), v2.CutMix(num_classes=3)])
        folder.collate = lambda samples: mix(*torch.utils.data.default_collate(samples))
    return folder


@regkit.Dataset.register
def graphs():
    from torch_geometric.data import Batch
    from torch_geometric.datasets import FakeDataset
    from torch_geometric.seed import seed_everything

    seed_everything(0)
    dataset = FakeDataset(SIZE, avg_num_nodes=8, avg_degree=3, num_channels=4, num_classes=3)
    dataset.collate = Batch.from_data_list
    return dataset


@regkit.Model.register
def gcn():
    from torch_geometric import nn as geometric

    layers = [
        (geometric.GCNConv(4, 8), "x, edge_index -> x"),
        nn.ReLU(),
        (geometric.global_mean_pool, "x, batch -> x"),
        geometric.Linear(8, 3),
    ]
    return geometric.Sequential("x, edge_index, batch", layers)


@regkit.Task.register
class GraphClassification:
    def step(self, model, batch):
        return functional.cross_entropy(model(batch.x, batch.edge_index, batch.batch), batch.y)


@regkit.Dataset.register
def shards(root: Path, shuffle: int = 0, seed: int | None = 0, splits: bool = False):
    import webdataset

    files = sorted(map(str, Path(root).glob("*.tar")))
    dataset = webdataset.WebDataset(files, shardshuffle=False, nodesplitter=None)
    dataset = dataset.shuffle(shuffle, **({} if seed is None else {"seed": seed}))
    dataset = dataset.decode().to_tuple("row.npy", "cls")
    dataset.splits_by_worker = splits
    return dataset


@regkit.Dataset.register
class Hdf5(torch.utils.data.Dataset):
    def __init__(self, path: Path, lazy: bool = False):
        self.path, self.file = path, None
        if not lazy:
            self.open()

    def open(self):
        import h5py

        self.file = h5py.File(self.path, "r")

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        if self.file is None:
            self.open()
        return self.file["rows"][index], self.file["labels"][index]


@regkit.Dataset.register
def streamed(path: Path, shuffle: int = 0):
    import datasets

    rows = datasets.load_dataset("json", data_files=str(path), streaming=True, split="train")
    return (rows.shuffle(seed=1, buffer_size=shuffle) if shuffle else rows).with_format("torch")


@regkit.Task.register
class ByColumn:
    def step(self, model, batch):
        return functional.cross_entropy(model(batch["row"]), batch["label"])


@regkit.Model.register
def with_loralib():
    import loralib

    model = nn.Sequential(loralib.Linear(4, 8, r=2), nn.Tanh(), loralib.Linear(8, 3, r=2))
    loralib.mark_only_lora_as_trainable(model)
    return model


@regkit.Model.register
def with_spectral_norm():
    as_hook, as_parametrization = nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm
    return nn.Sequential(as_hook(nn.Linear(4, 8)), nn.Tanh(), as_parametrization(nn.Linear(8, 3)))


@regkit.Dataset.register
class Sequences:
    def __init__(self):
        self.rows, self.labels = points()

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.rows[index : index + 1 + index % 5], self.labels[index]

    def collate(self, samples):
        rows, labels = zip(*samples, strict=True)
        return nn.utils.rnn.pack_sequence(rows, enforce_sorted=False), torch.stack(labels)


@regkit.Model.register
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 8, num_layers=2), nn.Linear(8, 3)

    def forward(self, packed):
        return self.head(self.lstm(packed)[1][0][-1])


@regkit.Task.register
class Recording:
    """Writes down the rows that it is given."""

    def step(self, model, batch):
        with open("seen", "a") as file:
            print(*batch[0][:, 0].tolist(), file=file)
        return functional.cross_entropy(model(batch[0]), batch[1])
