"""Small real file systems, each in a mount namespace of its own that ends with the test."""

import fcntl
import os
import struct
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

#: EXT4_IOC_SHUTDOWN, with the flag that stops the file system without flushing anything.
SHUT_DOWN, WITHOUT_FLUSHING = 0x8004587D, 2


@contextmanager
def mounted(folder, *mount, unshare=("--mount",)):
    """Gives the path by which other processes reach the file system."""
    folder.mkdir(exist_ok=True)
    script = 'mount "$@" && echo mounted && read -r _; umount "${!#}"'
    command = ["unshare", *unshare, "bash", "-c", script, "bash", *mount, folder]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip(f"this user can't mount a file system: {holder.stderr.read()}")
        yield Path(f"/proc/{holder.pid}/root{folder}")


def small_disk(folder, mebibytes):
    unshare = ("--map-root-user", "--mount")
    return mounted(folder, "-t", "tmpfs", "-o", f"size={mebibytes}m", "tmpfs", unshare=unshare)


def fill(disk):
    """Takes all the space that is free, and gives the file that holds it."""
    with (disk / "filler").open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(1 << 16))
    return disk / "filler"


class VolatileDisk:
    """An ext4 image that keeps only what was synced when its power is cut."""

    def __init__(self, folder, mebibytes):
        self.folder, self.image = folder, folder.with_suffix(".img")
        with self.image.open("wb") as image:
            image.truncate(mebibytes << 20)
        subprocess.run(["mkfs.ext4", "-q", self.image], check=True, env={"PATH": "/usr/sbin:/sbin"})
        #: A link, since the file system's own path changes each time that it is mounted.
        self.path = folder.with_suffix(".link")

    @contextmanager
    def powered(self):
        # Neither a timer nor a rename flushes what the program didn't.
        with mounted(self.folder, "-o", "loop,commit=600,noauto_da_alloc", self.image) as path:
            self.path.unlink(missing_ok=True)
            self.path.symlink_to(path)
            yield self.path

    def cut_power(self):
        root = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.ioctl(root, SHUT_DOWN, struct.pack("I", WITHOUT_FLUSHING))
        finally:
            os.close(root)
