"""Text to token ids. Texts that are named in advance are encoded together, on every core, while Python goes on."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

Batch = dict[str, Any]


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self._known = tokenizer, Batch()
        self("a")  # This turns off any padding or truncation that the tokenizer's core was saved with.

    def __call__(self, text: str) -> list[int]:
        if known := self._known.get(text):
            return list(known.ids)
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def start(self, texts: Iterable[str], pool: ThreadPoolExecutor) -> Future[Batch]:
        distinct, core = [*dict.fromkeys(texts)], getattr(self.tokenizer, "backend_tokenizer", None)

        def encode() -> Batch:
            found = core.encode_batch_fast(distinct, add_special_tokens=False) if core else []
            return dict(zip(distinct, found, strict=False))

        return pool.submit(encode)

    def use(self, batch: Future[Batch] | None) -> None:
        """A tokenizer's class may add to what its core does, so two texts are encoded both ways."""
        self._known = {}
        known = batch.result() if batch and not batch.exception() else {}
        samples = [pick(known, key=len) for pick in (min, max) if known]
        self._known = known if all(known[text].ids == self(text) for text in samples) else {}
