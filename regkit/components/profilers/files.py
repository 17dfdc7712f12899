"""Names a profiler's files, so that no rank and no resume overwrites another's."""

from pathlib import Path
from typing import Any

from regkit import dist
from regkit.files import writing


class ProfileFiles:
    def __init__(self, run: Any) -> None:
        self.folder: Path = run.dir / "profile"
        self.stamp = f"attempt{len(run.read_record()['attempts'])}-rank{dist.rank()}"

    def path(self, what: str, suffix: str) -> Path:
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
        return self.folder / f"{what}-{self.stamp}.{suffix}"
