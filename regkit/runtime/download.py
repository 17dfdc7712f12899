"""Fetches a file into the cache, once however many processes ask."""

import http.client
import logging
import os
import shutil
import urllib.request
from pathlib import Path

from filelock import FileLock

from regkit.config.secrets import URL_VARIABLE
from regkit.registry.errors import UserError
from regkit.runs.durable import checksum_of, replacing


def cache_folder() -> Path:
    """Return the folder for downloads and for data that can be made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "regkit")
    return Path(os.environ.get("REGKIT_CACHE") or default).expanduser()


def download(
    url: str, target: Path, checksum: str | None = None, algorithm: str = "sha256"
) -> Path:
    """Fetch `url` into `target` unless it is there already, and return `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if target.is_file() and (not checksum or checksum_of(target, algorithm) == checksum):
            return target
        if URL_VARIABLE in url:
            raise UserError(
                f"{url} is needed again, and a run does not store the credentials or the query of "
                "a URL. Give the whole URL as an override, or repeat the run's first command."
            )
        logging.getLogger(__name__).info(f"Downloading {url}")
        with replacing(target) as partial:
            try:
                with (
                    urllib.request.urlopen(url, timeout=60) as response,
                    partial.open("wb") as file,
                ):
                    shutil.copyfileobj(response, file)
                    if getattr(response, "length", None):
                        raise OSError(f"the connection closed {response.length} bytes early")
            except (OSError, ValueError, http.client.HTTPException) as error:
                raise UserError(f"Downloading {url} failed: {error}.") from None
            if checksum and (found := checksum_of(partial, algorithm)) != checksum:
                raise UserError(f"{url} has the {algorithm} checksum {found}, not {checksum}.")
    return target
