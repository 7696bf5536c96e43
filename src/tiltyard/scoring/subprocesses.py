"""Call a function in a child process, under hard limits on time and memory.

SQLite and SymPy evaluate what a model wrote. Either can spend minutes or gigabytes inside one call to C, which no
time-out within the same process can interrupt. A child can simply be ended. Children are reused, so an ordinary call
costs one round trip through a pipe.

This is no sandbox: the function itself must be safe to run on any input.
"""

import atexit
import faulthandler
import importlib
import marshal
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import LifoQueue
from typing import Any

from tiltyard.core.errors import TiltyardError

MEMORY_MB = 512
"""What a child may allocate beyond its imports. Only Linux enforces it."""
_CHILDREN_PER_FUNCTION = 4
# The status with which faulthandler's watchdog ends a process.
_TIMED_OUT = 1
_CHILD_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"


class SubprocessFailed(Exception):
    """The function raised an error, or passed a limit. The message says which."""


def call_with_limits(function: str, *arguments: Any, seconds: float) -> Any:
    """Return the result of `function`, which is named as `module:name`. Any thread may call this.

    The arguments and the result must be plain values: numbers, text, bytes, None, and lists or tuples of those.
    """
    idle = _idle_children(function, os.getpid())
    child = idle.get()
    try:
        return child.call(arguments, seconds)
    finally:
        idle.put(child)


@cache
def _idle_children(function: str, parent_pid: int) -> LifoQueue["_Child"]:
    """Return a function's pool. The pid is in the key because a fork must not share its parent's pipes."""
    idle = LifoQueue[_Child]()
    for _ in range(_CHILDREN_PER_FUNCTION):
        child = _Child(function)
        atexit.register(child.stop)
        idle.put(child)
    return idle


class _Child:
    """The parent's handle on one child process, which is started when first needed and again after it has ended."""

    def __init__(self, function: str) -> None:
        self.function = function
        self.process: subprocess.Popen[bytes] | None = None

    def call(self, arguments: tuple[Any, ...], seconds: float) -> Any:
        """Return the function's result, or raise `SubprocessFailed`."""
        try:
            if self.process is None or self.process.poll() is not None:
                self._start()
            error, result = self._exchange(arguments, seconds)
        except BaseException:  # After Ctrl-C, the reply that is still due would be taken for the next call's.
            self.stop()
            raise
        if error is not None:
            raise SubprocessFailed(error)
        return result

    def stop(self) -> None:
        """Kill the process, if there is one, and wait for it."""
        process = self.process
        self.process = None
        if process is not None:
            with suppress(OSError), process:
                process.kill()

    def _start(self) -> None:
        """Start the process, and wait until it has imported the function."""
        self.stop()
        self.process = subprocess.Popen(
            [sys.executable, "-c", _CHILD_PROGRAM, self.function, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # Ctrl-C lets a training step finish. If it reached the child, a right answer would score 0.
            start_new_session=True,
        )
        assert self.process.stdout
        try:
            error = marshal.load(self.process.stdout)
        except (EOFError, ValueError):
            error = f"{sys.executable} did not start {self.function}. Reinstall Tiltyard."
        if error is not None:
            raise TiltyardError(error)

    def _exchange(self, arguments: tuple[Any, ...], seconds: float) -> tuple[str | None, Any]:
        """Send one call, and return the reply: an error message or None, and the result."""
        process = self.process
        assert process and process.stdin and process.stdout
        try:
            marshal.dump((arguments, seconds), process.stdin)
            process.stdin.flush()
            error, result = marshal.load(process.stdout)
        except (EOFError, OSError) as cause:
            if process.wait() == _TIMED_OUT:
                raise SubprocessFailed(f"It did not finish within {seconds:g} seconds.") from cause
            raise SubprocessFailed("It crashed the process that evaluated it.") from cause
        return error, result


def serve(name: str) -> None:
    """The child's main loop: answer calls of one function, until the parent closes the pipe."""
    replies = sys.stdout.buffer
    sys.stdout = sys.stderr  # Whatever a library prints must stay out of the replies.
    module_name, _, function_name = name.partition(":")
    try:
        function = getattr(importlib.import_module(module_name), function_name)
    except Exception as error:
        marshal.dump(str(error), replies)
        replies.flush()
        return
    _limit_memory()
    marshal.dump(None, replies)
    replies.flush()

    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        arguments, seconds = marshal.load(sys.stdin.buffer)
        # This watchdog is a thread in C. It needs neither the GIL nor a living parent to end the process.
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            reply = marshal.dumps((None, function(*arguments)))
        except MemoryError:
            reply = marshal.dumps(("It needs too much memory.", None))
        except Exception as error:
            reply = marshal.dumps((str(error), None))
        faulthandler.cancel_dump_traceback_later()
        replies.write(reply)
        replies.flush()


def _limit_memory() -> None:
    """Limit this process to the address space that it has now plus `MEMORY_MB`, and turn off core dumps."""
    if sys.platform != "linux":
        return
    import resource

    mapped_pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = mapped_pages * resource.getpagesize() + MEMORY_MB * 2**20
    inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
    if inherited == resource.RLIM_INFINITY or limit < inherited:
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
