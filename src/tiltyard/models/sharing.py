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


def shared(key: Hashable | None, load: Callable[[], Any]) -> Any:
    """Modules of its own, around weights that others may hold too. With no `key`, the weights are its own as well."""
    if (last := _LAST.get()) is None:
        return load()
    if key not in last:
        last.clear()
        gc.collect()  # The side before is in a cycle of references.
        if key is None:
            return load()
        last[key] = load().requires_grad_(False)
    return deepcopy(last[key], {id(part): part for part in last[key].parameters()})
