"""One load of a base for the models that are built on it, such as an adapter and the king that it began as."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

_LAST = ContextVar[dict[Hashable, Any] | None]("last", default=None)


@contextmanager
def sharing_bases() -> Iterator[None]:
    """Within this, no loaded weight may be changed. Only the last base is kept, so it takes no further memory."""
    before = _LAST.set({})
    try:
        yield
    finally:
        _LAST.reset(before)


def shared(key: Hashable, load: Callable[[], Any]) -> Any:
    """Modules of its own, around weights that others may hold too."""
    if (last := _LAST.get()) is None:
        return load()
    if key not in last:
        if last:
            last.clear()
            gc.collect()  # A model is in a cycle of references.
        last[key] = load().requires_grad_(False)
    return deepcopy(last[key], {id(part): part for part in last[key].parameters()})
