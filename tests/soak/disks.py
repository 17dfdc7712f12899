"""Two ways to run out of room: a small file system that is really filled, and a limit on files."""

import contextlib
import ctypes
import itertools
import os
import resource
import shutil

import psutil

_CLONE_NEWNS, _CLONE_NEWUSER, _MS_REC, _MS_PRIVATE = 0x20000, 0x10000000, 0x4000, 0x40000


def best_at(folder):
    """Call this before there is a second thread, which importing torch may start."""
    try:
        return SmallDisk(folder)
    except OSError:
        return FileSizeLimit()


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), name)


class SmallDisk:
    description = "a tmpfs in a private mount namespace, filled to its last blocks or inodes"

    def __init__(self, folder):
        user, group = os.getuid(), os.getgid()
        _call("unshare", _CLONE_NEWNS | (_CLONE_NEWUSER if user else 0))
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items() if user else ():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
        _call("mount", None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None)
        _call(
            "mount", b"soak", bytes(folder), b"tmpfs", ctypes.c_ulong(0), b"size=4m,nr_inodes=300"
        )
        self.folder, self.ballast = folder, folder / "ballast"

    def fill(self, rng, processes):
        self.ballast.mkdir()
        spare = rng.choice([0, 0, 1, 2, 4])
        if rng.random() < 0.3:
            with contextlib.suppress(OSError):
                for number in itertools.count():
                    (self.ballast / str(number)).touch()
            for number in range(spare):
                (self.ballast / str(number)).unlink()
            return f"{spare} inodes left"
        with (self.ballast / "blocks").open("wb", buffering=0) as file:
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(2**20))
            file.truncate(file.tell() - spare * resource.getpagesize())
        return f"{spare} blocks left"

    def free(self):
        shutil.rmtree(self.ballast, ignore_errors=True)

    def close(self):
        _call("umount2", bytes(self.folder), 2)


class FileSizeLimit:
    description = "RLIMIT_FSIZE, set by prlimit on the live processes"

    def fill(self, rng, processes):
        limit = rng.randrange(512, 4096)  # a loader's shared memory counts as a file too
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.rlimit(resource.RLIMIT_FSIZE, (limit, limit))
        return f"{limit} bytes a file"

    def free(self):
        """The limit has ended with its processes."""

    close = free
