"""Finds the files behind a source of weights: a run, a folder, a file, a URL or a hub id."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from regkit.config.secrets import conceal
from regkit.registry.errors import UserError, require
from regkit.runs import checkpoints, exports, shard_index
from regkit.runs.creation import file_name
from regkit.runs.durable import checksum_of
from regkit.runs.folder import RunFolder
from regkit.runs.weights import weights_file
from regkit.runtime.download import cache_folder, download

_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SUFFIXES = (".index.json", ".safetensors", ".pt", ".pth", ".ckpt", ".bin")


def is_hub_id(source: str) -> bool:
    return "://" not in source and not Path(source).is_absolute()


def find_files(
    source: str,
    checkpoint: str | int = "final",
    sha256: str | None = None,
    revision: str | None = None,
) -> list[Path]:
    """Return a source's files of weights. A sharded checkpoint's folder counts as one file."""
    if "://" in source:
        return [_from_url(source, sha256 and sha256.lower())]
    path = _from_hub(source, revision) if is_hub_id(source) else Path(source)
    if (path / "run.json").exists():
        path = weights_file(RunFolder(path), checkpoint)
    elif checkpoint != "final":
        raise UserError(f"checkpoint={checkpoint} needs a run folder as the source.")
    elif (path / checkpoints.CHECKSUMS).exists() and (damage := checkpoints.damage(path)):
        raise UserError(f"{path} is damaged: {damage}.")
    exports.refuse_damaged(path)
    for shards in (path, checkpoints.located(path, checkpoints.WEIGHTS)):
        if (shards / shard_index.INDEX).is_file() and any(shards.glob("shard-*.safetensors")):
            if sha256:
                raise UserError(f"sha256 is for one file, and {shards} has several. Remove it.")
            return [shards]
    file = _in_folder(path) if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"There is no {file} to load weights from.")
    if sha256 and (found := checksum_of(file)) != sha256.lower():
        raise UserError(f"{file} has the sha256 checksum {found}, not {sha256}.")
    return [file.with_name(name) for name in _shards(file)] if file.suffix == ".json" else [file]


def _from_url(url: str, sha256: str | None) -> Path:
    """Download a file, and link it under the URL as a run stores it, for a later resume."""
    name = file_name(Path(urlsplit(url).path).name[-60:])
    keys = (hashlib.sha256(each.encode()).hexdigest()[:16] for each in (url, conceal(url)))
    folder, alias = (cache_folder() / "weights" / key for key in keys)
    file = download(url, folder / name, sha256)
    with suppress(OSError):  # it is there already, or is the folder itself
        alias.symlink_to(folder.name)
    return file


def _in_folder(folder: Path) -> Path:
    if usual := [folder / name for name in _USUAL_NAMES if (folder / name).is_file()]:
        return usual[0]
    for suffix in _SUFFIXES:
        found = sorted(folder.glob(f"*{suffix}"))
        if len(found) == 1:
            return found[0]
        if found:
            raise UserError(
                f"{folder} has several files of weights, such as {found[0].name}. Name one."
            )
    raise UserError(
        f"{folder} is not a run folder, and has no file that ends in {', '.join(_SUFFIXES)}."
    )


def _shards(index: Path) -> list[str]:
    try:
        return sorted(
            {Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()}
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{index} is not an index of shards: it has no weight_map.") from None


def _from_hub(name: str, revision: str | None) -> Path:
    require("huggingface_hub", extra="hf", purpose=f"'{name}', which is not a file,")
    from huggingface_hub import errors, hf_hub_download

    try:
        for usual in _USUAL_NAMES:
            try:
                file = Path(hf_hub_download(name, usual, revision=revision))
            except errors.EntryNotFoundError:
                continue
            for shard in _shards(file) if file.suffix == ".json" else ():
                hf_hub_download(name, shard, revision=revision)
            return file
        cause = f"it has none of {', '.join(_USUAL_NAMES)}, or cannot be reached"
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
    raise UserError(f"'{name}' is not a file or folder, and the model hub cannot give it: {cause}")
