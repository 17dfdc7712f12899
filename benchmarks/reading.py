"""One reading of data in a process of its own, which prints its seconds and its rise in memory.

python reading.py NAME PATH [OPTIONS]
"""

import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

EPOCHS, BATCH = 3, 32
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def _status(name: str) -> int:
    line = next(each for each in Path("/proc/self/status").read_text().splitlines() if name in each)
    return int(line.split()[1]) * 1024


def _report(load: Any) -> None:
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before, start = _status("VmRSS"), time.perf_counter()
    load()
    print(time.perf_counter() - start, _status("VmHWM") - before)


def pandas(path: str) -> None:
    import pandas

    _report(lambda: pandas.read_csv(path))


def dataset(path: str, name: str, options: str = "{}") -> None:
    import regkit

    made = regkit.Dataset.get_value_from_registry(name)
    _report(lambda: made(Path(path), **json.loads(options))[0])


def _torchvisions() -> Any:
    from torchvision import transforms

    crop, flip = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()
    return transforms.Compose([crop, flip, transforms.ToTensor(), transforms.Normalize(**IMAGENET)])


def _report_epoch(batches: Any, per_epoch: int) -> None:
    """The first epoch starts the workers, and is not counted."""
    ends = [time.perf_counter() for n, _ in enumerate(batches, 1) if n % per_epoch == 0]
    print((ends[-1] - ends[0]) / (EPOCHS - 1), 0)


def dataloader(path: str) -> None:
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    images = ImageFolder(path, _torchvisions())
    loader = DataLoader(images, BATCH, shuffle=True, num_workers=2, persistent_workers=True)
    _report_epoch(itertools.chain.from_iterable([loader] * EPOCHS), len(loader))


def image_folder(path: str, whose: str) -> None:
    import regkit

    @regkit.Job.register
    def read(loop: regkit.Loop, data: regkit.Data) -> None:
        batches = (batch for step in loop.steps({}) for batch in step)
        _report_epoch(batches, len(data.train) // BATCH)

    regkit.Transform.register_value(_torchvisions, "torchvision")
    crop = {"_name_": "random-resized-crop", "size": 224, "interpolation": "bilinear"}
    transform = [crop, "flip", {"_name_": "normalize", **IMAGENET}] if whose == "own" else whose
    config = {
        "job": "read",
        "data": {"train": {"_name_": "image-folder", "root": path, "transform": transform}},
        "trainer": {"epochs": EPOCHS, "batch_size": BATCH, "workers": 2, "device": "cpu"},
    }
    regkit.run(config, ["loggers.console=false"])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
