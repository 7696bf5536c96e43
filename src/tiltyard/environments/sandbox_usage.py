"""Measure what a sandbox holds, and keep it from holding memory that cannot be measured.

A control group would do both, but few users may create one. So the memory of all the sandbox's processes and files is
added up from outside, and a seccomp filter refuses the system calls whose memory neither would show.
"""

import errno
import os
import platform
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tiltyard.core.errors import TiltyardError

# The kernel's own memory for each of these, roughly. A socket is charged as if its buffer were full.
_INODE_BYTES = 2**10
_THREAD_BYTES = 2**15
_SOCKET_BYTES = 2**18
_PRIVATE_KILOBYTES = re.compile(rb"^(?:RssAnon|VmSwap|VmPTE):\s+(\d+)", re.MULTILINE)
# A line of /proc/PID/maps for shared anonymous memory: its start, end, offset and inode.
_SHARED_MAPPING = re.compile(
    rb"^(\w+)-(\w+) ...s (\w+) \S+ (\d+) +(?:/dev/zero \(deleted\)|\[anon_shmem:)", re.MULTILINE
)

# For each processor: its AUDIT_ARCH, and its numbers for memfd_create, shmget, msgget and semget.
_SYSTEM_CALLS = {
    "x86_64": (0xC000003E, (319, 29, 68, 64)),
    "aarch64": (0xC00000B7, (279, 194, 186, 190)),
}
# These have one number on every processor.
_IO_URING_SETUP = 425
_MEMFD_SECRET = 447

# The opcodes of classic BPF, and what a seccomp filter may return.
_BPF_LOAD_WORD = 0x20
_BPF_JUMP_IF_EQUAL = 0x15
_BPF_JUMP_IF_AT_LEAST = 0x35
_BPF_RETURN = 0x06
_SECCOMP_RET_ALLOW = 0x7FFF0000
_SECCOMP_RET_ERRNO = 0x00050000


class SandboxUsage:
    """Measures one sandbox from outside, through its first process, whose pid on the host is `pid`."""

    def __init__(self, pid: int, tmpfs_mounts: Sequence[str]) -> None:
        self.root = Path(f"/proc/{pid}/root")
        self.tmpfs_mounts = tmpfs_mounts

    def processes(self) -> list[Path]:
        """Return the folders of its processes in its own /proc, which lists them whoever their parent is."""
        return [folder for folder in (self.root / "proc").iterdir() if folder.name.isdigit()]

    def memory_bytes(self) -> int:
        """Return the memory of its processes, its files and its sockets together."""
        total = self._file_bytes() + self._socket_bytes()
        shared: dict[bytes, int] = {}
        for process in self.processes():
            with suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
                total += _process_bytes(process, shared)
        return total + sum(shared.values())

    def _file_bytes(self) -> int:
        """Return the memory of its files, including those that are deleted but still open."""
        total = 0
        for mount in self.tmpfs_mounts:
            usage = os.statvfs(self.root / mount.lstrip("/"))
            total += (usage.f_blocks - usage.f_bfree) * usage.f_frsize
            total += (usage.f_files - usage.f_ffree) * _INODE_BYTES
        return total

    def _socket_bytes(self) -> int:
        first_words = (self.root / "proc/1/net/sockstat").read_text().split()  # "sockets: used N"
        return int(first_words[2]) * _SOCKET_BYTES


def _process_bytes(process: Path, shared: dict[bytes, int]) -> int:
    """Return a process's private memory, and add the size of its shared mappings to `shared`, by inode.

    A shared mapping counts in full, because its pages outlive the process that touched them.
    """
    threads = list((process / "task").iterdir())
    for thread in threads:  # The first may have ended while the others run on, and it then reports no memory.
        kilobytes = _PRIVATE_KILOBYTES.findall((thread / "status").read_bytes())
        if not kilobytes:
            continue
        with suppress(PermissionError):  # It is running a program that the user may not read.
            for start, end, offset, inode in _SHARED_MAPPING.findall((thread / "maps").read_bytes()):
                extent = int(offset, 16) + int(end, 16) - int(start, 16)
                shared[inode] = max(extent, shared.get(inode, 0))
        return sum(map(int, kilobytes)) * 2**10 + len(threads) * _THREAD_BYTES
    return 0


def seccomp_filter() -> bytes:
    """Return a BPF program under which memfds, System V IPC and io_uring fail with ENOSYS.

    That is how they fail on a kernel that lacks them, so most programs then use a file in /dev/shm or /tmp instead.
    """
    if platform.machine() not in _SYSTEM_CALLS:
        raise TiltyardError(f"The sandbox runs on {' and '.join(_SYSTEM_CALLS)}, and this is {platform.machine()}.")
    architecture, numbers = _SYSTEM_CALLS[platform.machine()]
    # These two load from the kernel's `struct seccomp_data`, by offset.
    load_number = _instruction(_BPF_LOAD_WORD, operand=0)
    load_architecture = _instruction(_BPF_LOAD_WORD, operand=4)
    allow = _instruction(_BPF_RETURN, _SECCOMP_RET_ALLOW)
    refuse = _instruction(_BPF_RETURN, _SECCOMP_RET_ERRNO | errno.ENOSYS)

    # The 32-bit interfaces number their calls differently, so they are refused altogether. x32's start at 2**30.
    program = [load_architecture, _instruction(_BPF_JUMP_IF_EQUAL, architecture, skip_if_true=1), refuse]
    program += [load_number, _instruction(_BPF_JUMP_IF_AT_LEAST, 2**30, skip_if_false=1), refuse]
    for number in (*numbers, _IO_URING_SETUP, _MEMFD_SECRET):
        program += [_instruction(_BPF_JUMP_IF_EQUAL, number, skip_if_false=1), refuse]
    return b"".join([*program, allow])


def _instruction(code: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    """Return the kernel's `struct sock_filter`."""
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, operand)
