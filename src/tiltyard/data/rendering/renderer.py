"""The one renderer: rows to tokens, for training, sampling and scoring.

An answer's tokens are appended to the very prompt tokens that sampling will see, so no mask is ever cut out of a
longer encoding. Where a template rewrites earlier turns, a conversation becomes several branches of one tree.
"""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tiltyard.core.console import say
from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.core.hashing import digest
from tiltyard.data.images.image_ref import ImageRef
from tiltyard.data.images.image_tokens import ImageTokens, for_template, words_of
from tiltyard.data.rendering.batch_tokenizer import CONTEXT_CHARS, BatchTokenizer
from tiltyard.data.rendering.template import adds_bos, apply, choose_template, keeps_tools
from tiltyard.data.rendering.template_check import TemplateCheck
from tiltyard.data.rows.row import Message, Row, images_in, message_text, with_system
from tiltyard.data.rows.transcripts import without_terminator
from tiltyard.data.settings import RenderSettings

# A noncharacter. Put inside a special token's spelling, it marks where encoding must break, which keeps it text.
_BREAK = "\ufdd0"
_THINK_TAGS = {"<think>", "</think>"}
_CHUNK = 256
_CHUNK_CHARS = 2**21


@dataclass(frozen=True)
class Branch:
    """One sequence. Where `trained` is true, the token is predicted from those before it; the first never is."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]

    @classmethod
    def of(cls, prompt: ArrayLike, answer: ArrayLike) -> "Branch":
        ids = np.concatenate([np.asarray(prompt, np.int32), np.asarray(answer, np.int32)])
        return cls(ids, np.arange(len(ids)) >= max(np.size(prompt), 1))

    @property
    def count(self) -> int:
        return int(self.trained.sum())

    def __len__(self) -> int:
        return len(self.ids)


class Renderer:
    pictures: ImageTokens
    """Set by whoever knows the model."""
    context: float = math.inf
    """The most tokens that the model reads. `prompt` and `whole` stop encoding a text once it has more."""

    def __init__(
        self, tokenizer: Any, settings: RenderSettings, stop_ids: Collection[int] = (), uses_tools: bool = False
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise TiltyardError(f"{tokenizer.name_or_path} has no end-of-text token. Set eos_token in its tokenizer.")
        self.tokenizer, self.system = tokenizer, settings.system
        self.added: dict[int, list[int]] = {}
        """Tokens that training adds to the model, each with the ids that spelt it before."""
        self.template, self._folding = choose_template(tokenizer, settings.chat_template, settings.system, uses_tools)
        # The built-in part for tools lists them in a system message.
        if self.system is not None or (uses_tools and not keeps_tools(tokenizer, self.template)):
            self._allow_system()
        self._shown, self._encoder = TemplateCheck(tokenizer), BatchTokenizer(tokenizer)
        self._ready: dict[int, list[tuple[str, str]]] = {}
        self.bos = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
        self.start = self.bos
        """What stands before a plain text."""

        added = {token.content: token for token in tokenizer.added_tokens_decoder.values() if token.content[1:].strip()}
        chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "probe_answer"}]
        sample = apply(tokenizer, self.template, chat)
        self._closing = sample.partition("probe_answer")[2]
        marker = _any_of(added.keys() - _THINK_TAGS).search(self._closing)
        self.terminator: str = marker[0] if marker else tokenizer.eos_token
        ends = [tokenizer.convert_tokens_to_ids(self.terminator), tokenizer.eos_token_id, *stop_ids]
        self.stop_ids: list[int] = list(dict.fromkeys(ends))
        self._stop = _any_of(set(tokenizer.convert_ids_to_tokens(self.stop_ids)) & {*added, self.terminator})

        # An assistant may write special tags (think, tool_call), but nobody may write those that frame a turn.
        framing = {name for name in added if name in sample or self._stop.fullmatch(name)} - _THINK_TAGS
        self._framing = _any_of(framing | {tokenizer.bos_token or self.terminator})
        self._special = _any_of(framing | {name for name, token in added.items() if token.special})
        asked = apply(tokenizer, self.template, chat[:1], ask=True)
        self._asking = asked.removeprefix(apply(tokenizer, self.template, chat[:1])).strip()

    @property
    def identity(self) -> str:
        """All that decides a row's tokens. A template may print today's date, which a rendered sample shows."""
        sample = self.prompt_text([{"role": "user", "content": "q"}])
        return digest(self._spelling(), self.template, self._folding, self.system, self.stop_ids, self.start, sample)

    def met(self) -> dict[str, Any]:
        """What the rows so far have changed, or caused to be said."""
        return {
            "folds": self.template == self._folding,
            "said": self._shown.notes.state(),
        }

    def recall(self, met: dict[str, Any]) -> None:
        """Become as if those rows had been rendered."""
        if met["folds"]:
            self._allow_system()
        self._shown.notes.join(met["said"])

    def prefetch(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """The rows in chunks. While one is in hand, `branches` is quick for it, and the next is being encoded."""
        rest = iter(rows)

        def begin() -> tuple[list[Row], dict[int, list[tuple[str, str]]], Any]:
            chunk, ready, texts = _next_chunk(rest), {}, []
            with suppress(TiltyardError):  # It is raised again in its turn.
                for row in chunk:
                    if row.text is not None:
                        texts.append(row.text)
                    elif len(row.turns) == 1 and not images_in(row.messages):
                        [(prompt, answer)] = ready[id(row)] = list(self._turns(row))
                        texts += [prompt, tail := prompt[-CONTEXT_CHARS:], tail + answer]
            return chunk, ready, self._encoder.start(texts, pool)

        with ThreadPoolExecutor(1) as pool:
            try:
                coming = begin()
                while coming[0]:
                    (chunk, ready, batch), coming = coming, begin()
                    self._ready = ready
                    self._encoder.use(batch)
                    yield chunk
            finally:
                self._ready = {}
                self._encoder.use(None)

    def prompt(self, messages: list[Message], tools: Any = None, where: str = "") -> list[int]:
        """The tokens after which the model answers."""
        guarded = self._guarded(messages, where)
        text = self._text(guarded, self._guard(tools), True, where)
        return self.overflow(text, self.context) or self._numbered(self._encode(text), guarded)

    def whole(self, row: Row, answer: list[Message]) -> list[int]:
        """A finished conversation as the template writes it, which is what a reward model reads."""
        if row.text is not None:
            text = answer[0]["content"]
            return self.overflow(text, self.context) or self.start + self.document(text)
        said = self._guarded(row.messages[: row.start] + answer)
        text = self._text(said, self._guard(row.tools), False, row.where)
        return self.overflow(text, self.context) or self._encode(text)

    def overflow(self, text: str, limit: float) -> list[int] | None:
        """Return more than `limit` of an enormous text's first tokens, which show that it cannot fit, or else None."""
        return self._encoder.overflow(text.replace(_BREAK, ""), limit)

    def prompt_text(self, messages: list[Message], tools: Any = None) -> str:
        return self._text(self._guarded(messages), self._guard(tools), True, "").replace(_BREAK, "")

    def branches(self, row: Row, limit: float = math.inf) -> list[Branch]:
        """A row's tokens, with each assistant turn and its one terminator trained.

        Each turn renders all before it, so the work stops after the first turn that starts past `limit` tokens.
        An enormous turn is encoded only until it passes the limit.
        """
        if row.text is not None:
            return [Branch.of(self.start, self.document(row.text))] if row.text.strip() else []
        ids: list[int] = []
        trained: list[bool] = []
        branches: list[Branch] = []
        seen = None

        def finished() -> list[Branch]:
            numbered = self._numbered(ids, with_system(row.messages, self.system))
            return [Branch(np.array(numbered, np.int32), np.array(trained))] if ids else []

        for prompt, answer in self._ready.get(id(row)) or self._turns(row):
            if overflow := self.overflow(prompt + answer, limit):
                return [*branches, *finished(), Branch.of([], overflow)]
            gap = self._joined(seen, prompt[len(seen) :]) if seen and prompt.startswith(seen) else None
            if gap is None:
                branches += finished()
                ids, trained, gap = [], [], self._encode(prompt)
            natural = self._joined(prompt, answer)
            reply = natural or self._after(answer)
            ids += gap + reply
            trained += [False] * len(gap) + [True] * len(reply)
            if len(ids) - len(reply) > limit:
                break
            # If the two merge where they meet, later turns see other tokens for this one, so it ends a branch.
            seen = prompt + answer if natural else None
        return branches + finished()

    def answer_ids(self, message: Message) -> list[int]:
        """The tokens that training would teach for this answer, its terminator included."""
        branch = self.branches(Row(messages=[{"role": "user", "content": "q"}, {"role": "assistant"} | message]))[0]
        return list(branch.ids[branch.trained].tolist())

    @cached_property
    def lead_in(self) -> list[int]:
        """What the template writes before any answer that has no reasoning, such as an empty thinking block."""
        pairs = zip(*(self.answer_ids({"content": text}) for text in "{a"), strict=False)
        return [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]

    def document(self, text: str) -> list[int]:
        """Plain text as written, with no BOS, ended by its own terminator or else by one EOS."""
        if text.rstrip().endswith((self.terminator, self.tokenizer.eos_token)):
            text = text.rstrip()
        ids = self._raw(text)
        ids = ids[1:] if self.bos and ids[:1] == self.bos else ids
        end = self.tokenizer.eos_token_id
        return ids if ids[-1:] in ([self.stop_ids[0]], [end]) else [*ids, end]

    def opening(self, text: str) -> list[int]:
        """The tokens from which a model continues a plain text."""
        return self.start + self.document(text)[:-1] or [self.tokenizer.eos_token_id]

    def decode(self, ids: Sequence[int]) -> str:
        """An answer in full, less only its terminator: tags that are special tokens stay."""
        return self.spell(ids[:-1] if len(ids) and ids[-1] in self.stop_ids else ids)

    def spell(self, ids: Sequence[int]) -> str:
        ids = [token if token >= 0 else self.pictures.soft for token in ids]
        return str(self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _spelling(self) -> list[Any]:
        core, own = getattr(self.tokenizer, "backend_tokenizer", None), self.tokenizer
        return [core.to_str() if core else own.get_vocab(), type(own).__name__, own.special_tokens_map]

    def _numbered(self, ids: list[int], messages: list[Message]) -> list[int]:
        return self.pictures.numbered(ids, messages) if images_in(messages) else ids

    def _turns(self, row: Row) -> Iterator[tuple[str, str]]:
        messages, tools = self._guarded(row.messages, row.where), self._guard(row.tools)
        for index in row.turns:
            index += len(messages) - len(row.messages)
            prompt = self._text(messages[:index], tools, True, row.where)
            whole = self._text(messages[: index + 1], tools, False, row.where)
            yield prompt, self._answer(prompt, whole, messages[index])

    def _answer(self, prompt: str, whole: str, message: Message) -> str:
        """The template's own wording of a turn where that follows from the prompt and loses nothing."""
        rest = whole[len(prompt) :]
        stop = self._stop.search(rest)
        body = rest[: stop.start()] if stop else rest.removesuffix(self._closing)
        said, reasoning = message_text(message), message.get("reasoning_content", "")
        parts = re.split("</?think>", reasoning + "</think>" + message["content"])
        if whole.startswith(prompt) and all(part.strip() in body for part in parts):
            return body + (stop[0] if stop else self.terminator)
        said = f"<think>\n{reasoning}\n</think>\n\n{said}" if reasoning else said
        if prompt.rstrip().endswith("<think>"):
            opened = said.lstrip().removeprefix("<think>").lstrip("\n")
            said = opened if "</think>" in said else f"\n</think>\n\n{opened}"
        return said + self.terminator

    def _text(self, messages: list[Message], tools: Any, ask: bool, where: str) -> str:
        def render(said: list[Message]) -> str:
            return apply(self.tokenizer, self.template, [*map(for_template, said)], tools, ask)

        seen = images_in(messages) and self.pictures.processor  # It says so if the model reads no images.
        if any(message["role"] == "system" for message in messages):
            self._allow_system()
        try:
            text = render(messages)
        except Exception as error:
            raise TiltyardError(
                f"{where or 'A prompt'}: the chat template refuses this conversation ({first_line(error)}). "
                "Fix the row, or use --chat-template builtin."
            ) from error
        self._shown.check([*map(words_of, messages)], text, render, ask, where or "A prompt")
        return self.pictures.expanded(text, messages, where or "A prompt") if seen else text

    def _allow_system(self) -> None:
        """Done only once it is needed, so that a run without system messages saves the model's template unchanged."""
        if self.template != self._folding:
            say("The chat template has no system role, so a system message is put at the head of the user's turn.")
            self.template = self._folding

    def _guarded(self, messages: list[Message], where: str = "") -> list[Message]:
        for message in messages if where else ():
            if fault := self._templated(message["role"], message["content"].strip()):
                raise TiltyardError(f"{where}: {fault}, which would be applied twice. Give the bare text, or messages.")
        return [self._guard(one, one["role"] == "assistant") for one in with_system(messages, self.system)]

    def _templated(self, role: str, text: str) -> str | None:
        """The reader undoes the common templates. This catches the model's own, whatever it is."""
        if role == "user" and self._framing.search(self._asking) and self._framing.match(text) and self._asking in text:
            return "the prompt is already in the chat template"
        if role == "assistant" and text.endswith(self.terminator) and without_terminator(text) == text:
            return f"the answer already ends with the template's {self.terminator}"
        return None

    def _guard(self, value: Any, by_assistant: bool = False) -> Any:
        if isinstance(value, str) and not isinstance(value, ImageRef):
            tokens = self._framing if by_assistant else self._special
            return tokens.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {self._guard(key, by_assistant): self._guard(part, by_assistant) for key, part in value.items()}
        return [self._guard(part, by_assistant) for part in value] if isinstance(value, list) else value

    def _raw(self, text: str) -> list[int]:
        self._shown.check_spelling(text)
        return self._encoder(text)

    def _encode(self, text: str) -> list[int]:
        first, *rest = text.split(_BREAK)
        return self._raw(first) + [token for piece in rest for token in self._after(piece)]

    def _joined(self, before: str, text: str) -> list[int] | None:
        """The tokens of `text` as it follows `before`, or None if a token spans the two."""
        tail = before[-CONTEXT_CHARS:]
        head, both = self._encode(tail), self._encode(tail + text)
        return both[len(head) :] if both[: len(head)] == head else None

    def _after(self, text: str) -> list[int]:
        """Tokens for text in mid-sequence, without the space that some tokenizers put at a start."""
        return self._joined("\n", text) or self._joined("0", text) or self._encode(text)


def _next_chunk(rows: Iterator[Row]) -> list[Row]:
    """Take as many rows as are worth encoding together, and fewer if they are long."""
    chunk = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += len(row.text or "") + sum(len(message["content"]) for message in row.messages)
        if len(chunk) == _CHUNK or size > _CHUNK_CHARS:
            break
    return chunk


def _any_of(words: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)")
