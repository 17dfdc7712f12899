"""A mirror's address, its manifest, and the requests that regkit makes to its file system."""

import hashlib
import json
import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from regkit.registry.errors import UserError, require

OWN = ".mirror"
"""The folder in a mirror that holds all but the run's own files."""
TIMEOUT_VARIABLE = "REGKIT_MIRROR_TIMEOUT"
_FORMAT = 1
_TRANSFERS = 4
_NO_FILE = FileNotFoundError, NotADirectoryError, IsADirectoryError
T = TypeVar("T")


class MirrorError(UserError):
    """A request has failed, and may succeed later."""


class ConflictError(UserError):
    """The mirror is not this folder's to write."""


def timeout() -> float:
    """Return the seconds after which a silent store, or a silent run, counts as gone."""
    with suppress(ValueError):
        if 0 < (seconds := float(os.environ.get(TIMEOUT_VARIABLE) or 30)) < 10**6:
            return seconds
    raise UserError(f"${TIMEOUT_VARIABLE} has to be a positive number of seconds.")


def is_url(text: object) -> bool:
    return isinstance(text, str) and bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", text))


def checked_url(url: str) -> str:
    """Return `url` without a final slash, or raise a ValueError. Nothing is contacted."""
    import fsspec

    scheme, _, place = url.partition("://")
    if not is_url(url) or not place.strip("/"):
        raise ValueError("Expected a URL, such as s3://bucket/run or file:///mnt/backup/run.")
    if re.match(r"[^/]*:.*@", place) or "?" in place:
        raise ValueError(
            "A mirror's URL is stored with the run, so it may not hold a password or a query. "
            "Give those through the file system's own variables, such as AWS_SECRET_ACCESS_KEY."
        )
    if re.search(r"[*\[\]#\"\\]|::|/\.\.?(/|$)|[^/]//", place):
        raise ValueError("A mirror's URL may not hold any of: * [ ] # \" \\ :: // /./ /../")
    if scheme in ("http", "https", "memory"):
        raise ValueError(f"A run cannot be kept at {scheme}://. Use one such as s3:// or file://.")
    if scheme in ("file", "local") and not place.startswith("/"):
        raise ValueError(f"Give the whole path, with three slashes: file://{Path(place).resolve()}")
    try:
        if scheme in ("s3", "s3a"):
            require("s3fs", extra="s3", purpose=f"{scheme}://")
        else:
            fsspec.get_filesystem_class(scheme)
    except (ImportError, UserError) as error:
        raise ValueError(str(error)) from None
    return url.rstrip("/")


def fingerprint(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


@dataclass
class Entry:
    sha256: str
    size: int
    mtime_ns: int
    is_recent: bool = False
    """It was read so soon after a write that another write might keep its size and time."""
    aside: str = ""
    """Its name in `.mirror/files/`, which no other content or writer has, if it is kept there."""

    def place(self, name: str) -> str:
        return f"{OWN}/files/{self.aside}" if self.aside else name


@dataclass
class Manifest:
    """Lists one whole state of a run. A file counts only once a manifest has it."""

    writer: str = ""
    """Names the upload process that wrote it."""
    serial: int = 0
    files: dict[str, Entry] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    empty_folders: list[str] = field(default_factory=list)
    loose: list[str] = field(default_factory=list)
    """What regkit may have written besides, and so may delete."""
    unsafe: list[str] = field(default_factory=list)
    """The places at which a request of an earlier writer may still arrive."""

    @classmethod
    def parse(cls, text: bytes, url: str) -> "Manifest":
        try:
            stored = json.loads(text)
            if stored.pop("format") > _FORMAT:
                raise ConflictError(f"{url} was written by a newer regkit. Upgrade regkit.")
            files = {name: Entry(**each) for name, each in stored["files"].items()}
            found = cls(**stored | {"files": files})
            targets = (posixpath.join(name, "..", to) for name, to in found.links.items())
            others = *found.links, *found.empty_folders, *found.loose
            for name in (*files, *others, *map(posixpath.normpath, targets)):
                if name.startswith("/") or ".." in name.split("/"):
                    raise ValueError(f"{name} is outside the run")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ConflictError(f"The manifest of {url} is damaged: {error}") from None
        return found


class Mirror:
    """Makes requests for names below one URL. Use each from one thread."""

    def __init__(self, url: str, on_answer: Callable[[], Any] = lambda: None) -> None:
        import fsspec

        self._on_answer: Callable[[], Any] = lambda: None  # opening sends no request
        try:
            self.url = checked_url(url)
        except ValueError as error:
            raise UserError(f"{url}: {error}") from None
        with self._asking("open"):
            options = {"use_listings_cache": False, "skip_instance_cache": True}
            self._fs, self._root = fsspec.core.url_to_fs(self.url, **options)
        self._on_answer = on_answer

    @contextmanager
    def _asking(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each file system has its own exception types
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise MirrorError(f"Cannot {verb} the mirror {self.url}: {cause}") from error
        self._on_answer()

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def listing(self, folder: str = "") -> dict[str, bool]:
        """Return, for each name in a folder, whether it is a folder. A file lists itself."""
        with self._asking("list"), suppress(FileNotFoundError):
            path = self._path(folder)
            found = ((e["name"].rstrip("/"), e) for e in self._fs.ls(path, detail=True))
            return {
                posixpath.basename(name): each["type"] == "directory"
                for name, each in found
                if name != path or each["size"]  # a console's marker for an empty folder
            }
        return {}

    def read(self, name: str) -> bytes | None:
        with self._asking("read"), suppress(*_NO_FILE):
            return bytes(self._fs.cat_file(self._path(name)))
        return None

    def download(self, name: str, file: Path) -> bool:
        """Download `name` to `file`, and return whether it exists."""
        with self._asking("read"), suppress(*_NO_FILE):
            self._fs.get_file(self._path(name), str(file))
            return True
        return False

    def write(self, name: str, content: bytes) -> None:
        self._put(name, lambda path: self._fs.pipe_file(path, content))

    def create(self, name: str, content: bytes) -> None:
        """Write a file unless it exists."""

        def create(path: str) -> None:
            with suppress(FileExistsError):
                self._fs.pipe_file(path, content, mode="create")

        self._put(name, create)

    def upload(self, file: Path, name: str) -> None:
        self._put(name, lambda path: self._fs.put_file(str(file), path))

    def _put(self, name: str, put: Callable[[str], Any]) -> None:
        with self._asking("write to"):
            try:
                put(path := self._path(name))
            except FileNotFoundError:
                # makedirs would also create a bucket whose name was mistyped.
                if not self._fs.exists(re.sub(r"(?<=.)/.*", "", self._root)):
                    raise
                self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
                put(path)

    def delete(self, name: str) -> None:
        with self._asking("delete from"), suppress(*_NO_FILE):
            self._fs.rm_file(self._path(name))
        if not self._fs.async_impl:  # an object store has no folders
            with suppress(Exception):  # the first that is not empty ends it
                while (name := posixpath.dirname(name)) not in ("", OWN):
                    self._fs.rmdir(self._path(name))

    def each(self, transfer: Callable[[str], T], names: Iterable[str]) -> list[T]:
        """Call `transfer` for each name, several at a time where the file system allows that."""
        with ThreadPoolExecutor(_TRANSFERS if self._fs.async_impl else 1) as pool:
            return list(pool.map(transfer, names))

    def manifest_numbers(self) -> list[int]:
        """Return the lease numbers that have a manifest, in ascending order.

        Each lease has a manifest of its own, so a late write under an old one is ignored.
        """
        found = (re.fullmatch(r"manifest-(\d+)\.json", name) for name in self.listing(OWN))
        return sorted(int(each[1]) for each in found if each)

    def manifest(self) -> Manifest | None:
        for _ in range(3):  # a new writer may just have replaced it
            if not (numbers := self.manifest_numbers()):
                return None
            if (text := self.read(_manifest_name(numbers[-1]))) is not None:
                return Manifest.parse(text, self.url)
        raise MirrorError(f"The mirror {self.url} lists a manifest that it does not give")

    def own_objects(self) -> set[str]:
        """Return what is in `.mirror/`, apart from the manifests and the leases."""
        unfinished = (name for name in self.listing(OWN) if name.endswith(".new"))
        files = (f"files/{name}" for name in self.listing(f"{OWN}/files"))
        return {f"{OWN}/{name}" for name in (*unfinished, *files)}

    def put_manifest(self, manifest: Manifest, lease: int) -> None:
        name = _manifest_name(lease)
        self.write(f"{name}.new", json.dumps({"format": _FORMAT} | asdict(manifest)).encode())
        with self._asking("write to"):
            self._fs.mv(self._path(f"{name}.new"), self._path(name))
        for old in (each for each in self.manifest_numbers() if each < lease):
            self.delete(_manifest_name(old))


def _manifest_name(lease: int) -> str:
    return f"{OWN}/manifest-{lease}.json"


def import_file_system(url: str) -> None:
    """Import the URL's fsspec backend. Call it before a time-out starts, as the import is slow."""
    import fsspec

    with suppress(ImportError, ValueError):  # which `Mirror` reports
        fsspec.get_filesystem_class(url.partition("://")[0])


def reach(url: str, seconds: float) -> Mirror:
    """Return a mirror that has answered in time. A client may retry for minutes on its own."""
    import_file_system(url)
    answer: Future[Mirror] = Future()

    def ask() -> None:
        try:
            (mirror := Mirror(url)).listing(OWN)
            answer.set_result(mirror)
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="regkit-mirror", daemon=True).start()
    try:
        return answer.result(seconds)
    except TimeoutError:
        raise MirrorError(f"The mirror {url} has not answered in {seconds:g} s") from None
