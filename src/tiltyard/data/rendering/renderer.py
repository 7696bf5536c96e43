"""The renderer turns rows into token ids. Training, sampling and scoring all use it, so they see the same tokens.

The usual way to train on a conversation is to encode all of it, and then search for the answers to make a loss mask.
That goes wrong when a token spans the start of an answer, or when the template writes a finished turn differently from
the prompt for it. So the renderer works in the order in which a model is sampled. For each answer, it:

1. applies the chat template to the messages before the answer, which gives the *prompt*;
2. applies it again with the answer, and takes what was added, up to the token that ends a turn (the *terminator*);
3. appends the answer's tokens to the very tokens of the prompt, and marks them alone as trained.

With ChatML, and brackets around what is trained, two exchanges give:

    <|im_start|>user Hi<|im_end|> <|im_start|>assistant [Hello<|im_end|>]
    <|im_start|>user Bye<|im_end|> <|im_start|>assistant [Goodbye<|im_end|>]

Such a sequence with its loss mask is a `Branch`. Usually each prompt continues the text before it, and a conversation
is one branch. Some templates rewrite earlier turns, as Qwen3's does when it removes their reasoning. A new branch then
starts, so that each answer is still trained after the prompt that sampling would give. The engine merges the branches
into a prefix tree, which computes their shared tokens once.

Steps 1 and 2, which deal in text alone, are in `chat_formatter.py`.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tiltyard.core.errors import TiltyardError
from tiltyard.core.hashing import digest
from tiltyard.data.images.image_tokens import ImageTokens
from tiltyard.data.rendering.batch_tokenizer import CONTEXT_CHARS, BatchTokenizer, encode_after
from tiltyard.data.rendering.chat_formatter import ChatFormatter
from tiltyard.data.rendering.prefetch import Prefetcher
from tiltyard.data.rendering.template import adds_bos
from tiltyard.data.rendering.template_check import TemplateCheck
from tiltyard.data.rendering.turn_markers import ESCAPE
from tiltyard.data.rows.row import Message, Row, images_in, with_system
from tiltyard.data.settings import RenderSettings


@dataclass(frozen=True)
class Branch:
    """A sequence of tokens with its loss mask."""

    ids: NDArray[np.int32]
    """The token ids, of shape (length,)."""
    trained: NDArray[np.bool_]
    """Of shape (length,). Where it is true, the token is predicted from those before it, so the first is false."""

    @classmethod
    def of(cls, prompt: ArrayLike, answer: ArrayLike) -> "Branch":
        """Return the branch that trains the ids of `answer` after those of `prompt`."""
        ids = np.concatenate([np.asarray(prompt, np.int32), np.asarray(answer, np.int32)])
        first_trained = max(np.size(prompt), 1)
        return cls(ids, np.arange(len(ids)) >= first_trained)

    @property
    def count(self) -> int:
        """The number of trained tokens."""
        return int(self.trained.sum())

    def __len__(self) -> int:
        return len(self.ids)


@dataclass
class _DraftBranch:
    """A branch to which turns are still being added."""

    ids: list[int] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)
    text: str | None = None
    """The text whose encoding is `ids`. It is None if no further turn can join this branch."""

    def extend(self, ids: list[int], trained: bool) -> None:
        self.ids += ids
        self.trained += [trained] * len(ids)


class Renderer:
    """Turns rows into token ids and back, for one tokenizer and one chat template.

    `branches` gives the tokens to train on, `prompt` those to sample from, and `decode` the text of a sampled answer.
    An argument called `where` is a row's file and line, for messages to the user.
    """

    context: float = math.inf
    """The most tokens that the model reads. `prompt` and `conversation_ids` stop encoding a text once it has more."""

    def __init__(
        self, tokenizer: Any, settings: RenderSettings, stop_ids: Collection[int] = (), uses_tools: bool = False
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise TiltyardError(f"{tokenizer.name_or_path} has no end-of-text token. Set eos_token in its tokenizer.")
        self.tokenizer = tokenizer
        self.system = settings.system
        """If given, the system message that replaces each row's own."""
        self.added_tokens: dict[int, list[int]] = {}
        """The ids of tokens that training adds to the model, each with the ids that encoded its text before."""

        self._check = TemplateCheck(tokenizer)
        self._formatter = ChatFormatter(tokenizer, settings, self._check, stop_ids, uses_tools)
        self._batch_tokenizer = BatchTokenizer(tokenizer)
        self._prefetcher = Prefetcher(self._formatter, self._batch_tokenizer)

        self.bos = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
        """The beginning-of-sequence token, if the tokenizer adds one. In a conversation, the template writes it."""
        self.start = self.bos
        """The ids that stand before a plain text."""

        self.terminator: str = self._formatter.markers.terminator
        """The token that ends an answer, such as `<|im_end|>`."""
        self.stop_ids: list[int] = self._formatter.markers.stop_ids
        """The ids at which sampling stops. The terminator's is first."""

    @property
    def template(self) -> str:
        """The chat template in use, as Jinja."""
        return self._formatter.template

    @property
    def image_tokens(self) -> ImageTokens:
        """The tokens that stand for images. They depend on the model, so the code that loads it sets this."""
        return self._formatter.image_tokens

    @image_tokens.setter
    def image_tokens(self, image_tokens: ImageTokens) -> None:
        self._formatter.image_tokens = image_tokens

    # Tokens for training

    def prefetch(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """Yield the rows in chunks, for which `branches` is quick until the next chunk is asked for."""
        return self._prefetcher.chunks(rows)

    def branches(self, row: Row, limit: float = math.inf) -> list[Branch]:
        """Return a row's tokens, in which each answer and its one terminator are trained. All of a plain text is.

        `limit` only saves work, and the caller still has to cut the result. Each turn templates everything before it,
        so the work stops after the first answer that starts past `limit` tokens. An enormous turn is encoded only until
        it passes the limit.
        """
        if row.text is not None:
            return [Branch.of(self.start, self.document(row.text))] if row.text.strip() else []

        drafts: list[_DraftBranch] = []
        for turn in self._prefetcher.turns(row):
            overflow = self.overflow(turn.prompt + turn.answer, limit)
            if overflow:
                return [*self._finish(drafts, row), Branch.of(prompt=[], answer=overflow)]

            # The prompt continues the current branch if it can, and otherwise starts a new one.
            prompt_ids = self._encode_rest_of_prompt(drafts[-1], turn.prompt) if drafts else None
            if prompt_ids is None:
                drafts.append(_DraftBranch())
                prompt_ids = self._encode(turn.prompt)
            draft = drafts[-1]
            draft.extend(prompt_ids, trained=False)
            answer_start = len(draft.ids)

            answer_ids = self._encode_after(turn.prompt, turn.answer)
            if answer_ids:
                draft.text = turn.prompt + turn.answer
            else:
                # A token would span the end of the prompt and the start of the answer. Sampling cannot write that
                # token, so the answer is encoded apart. Later prompts do hold it, so they cannot join this branch.
                answer_ids = self._encode_mid_sequence(turn.answer)
                draft.text = None
            draft.extend(answer_ids, trained=True)

            if answer_start > limit:
                break
        return self._finish(drafts, row)

    def _encode_rest_of_prompt(self, draft: _DraftBranch, prompt: str) -> list[int] | None:
        """Return the tokens that `prompt` adds to a branch, or None if it does not start with the branch's tokens."""
        if draft.text and prompt.startswith(draft.text):
            return self._encode_after(draft.text, prompt[len(draft.text) :])
        return None

    def _finish(self, drafts: list[_DraftBranch], row: Row) -> list[Branch]:
        """Return the drafts as arrays, with each image's id in its place."""
        messages = with_system(row.messages, self.system)
        branches = []
        for draft in drafts:
            ids = self._with_image_ids(draft.ids, messages)
            branches.append(Branch(np.array(ids, np.int32), np.array(draft.trained)))
        return branches

    def document(self, text: str) -> list[int]:
        """Return the tokens of a plain text, with no BOS. They end with the text's own terminator, or else one EOS."""
        if text.rstrip().endswith((self.terminator, self.tokenizer.eos_token)):
            text = text.rstrip()
        ids = self._tokenize(text)
        if self.bos and ids[:1] == self.bos:
            ids = ids[1:]
        terminator_id = self.stop_ids[0]
        eos_id = self.tokenizer.eos_token_id
        if ids and ids[-1] in (terminator_id, eos_id):
            return ids
        return [*ids, eos_id]

    def answer_ids(self, message: Message) -> list[int]:
        """Return the tokens that training would teach for this answer, with its terminator."""
        row = Row(messages=[{"role": "user", "content": "q"}, {"role": "assistant"} | message])
        branch = self.branches(row)[0]
        return list(branch.ids[branch.trained].tolist())

    @cached_property
    def answer_prefix(self) -> list[int]:
        """The tokens that the template puts before any answer with no reasoning, such as an empty thinking block."""
        # Two answers that differ from their first character have nothing else in common.
        first_answer = self.answer_ids({"content": "{"})
        second_answer = self.answer_ids({"content": "a"})
        shared = []
        for first_id, second_id in zip(first_answer, second_answer, strict=False):
            if first_id != second_id:
                break
            shared.append(first_id)
        return shared

    # Tokens for sampling and scoring

    def prompt(self, messages: list[Message], tools: Any = None, where: str = "") -> list[int]:
        """Return the tokens after which the model writes its answer to these messages."""
        text = self._formatter.prompt(messages, tools, where)
        messages = with_system(messages, self.system)
        return self.overflow(text, self.context) or self._with_image_ids(self._encode(text), messages)

    def prompt_text(self, messages: list[Message], tools: Any = None) -> str:
        """Return the text that `prompt` encodes."""
        return self._formatter.prompt(messages, tools, where="").replace(ESCAPE, "")

    def text_prompt(self, text: str) -> list[int]:
        """Return the tokens from which a model continues a plain text. There is always at least one."""
        ids = self.start + self.document(text)[:-1]
        return ids or [self.tokenizer.eos_token_id]

    def conversation_ids(self, row: Row, answer: list[Message]) -> list[int]:
        """Return the tokens of a row's prompt and `answer` as one finished conversation, which a reward model reads."""
        if row.text is not None:
            text = answer[0]["content"]
            return self.overflow(text, self.context) or self.start + self.document(text)
        text = self._formatter.conversation(row.messages[: row.start] + answer, row.tools, row.where)
        return self.overflow(text, self.context) or self._encode(text)

    def overflow(self, text: str, limit: float) -> list[int] | None:
        """Return an enormous text's first tokens as soon as they pass `limit`, or None if it must be encoded whole."""
        return self._batch_tokenizer.overflow(text.replace(ESCAPE, ""), limit)

    # From tokens back to text

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of a sampled answer without its terminator. Other special tokens, such as <think>, stay."""
        if len(ids) and ids[-1] in self.stop_ids:
            ids = ids[:-1]
        return self.detokenize(ids)

    def detokenize(self, ids: Sequence[int]) -> str:
        """Return the exact text of these tokens. An image's ids, which are negative, become the model's image token."""
        ids = [token if token >= 0 else self.image_tokens.soft_token_id for token in ids]
        return str(self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    # From text to tokens

    def _encode(self, text: str) -> list[int]:
        """Return the tokens of a templated text. It is encoded apart at each escape, so escaped tokens stay text."""
        first_piece, *later_pieces = text.split(ESCAPE)
        ids = self._tokenize(first_piece)
        for piece in later_pieces:
            ids += self._encode_mid_sequence(piece)
        return ids

    def _encode_after(self, context: str, text: str) -> list[int] | None:
        """Return the tokens of `text` as it follows `context`, or None if a token spans the two."""
        return encode_after(context[-CONTEXT_CHARS:], text, self._encode)

    def _encode_mid_sequence(self, text: str) -> list[int]:
        """Return the tokens of `text` without the space that some tokenizers add at the start of a sequence."""
        # It is encoded after a character with which it does not merge.
        return self._encode_after("\n", text) or self._encode_after("0", text) or self._encode(text)

    def _tokenize(self, text: str) -> list[int]:
        """Return a new list of the tokenizer's own ids for `text`. Every token of a row passes through here."""
        self._check.check_characters(text)
        return self._batch_tokenizer(text)

    def _with_image_ids(self, ids: list[int], messages: list[Message]) -> list[int]:
        """Return `ids` with the model's image tokens replaced by the ids of the messages' images."""
        return self.image_tokens.with_image_ids(ids, messages) if images_in(messages) else ids

    # For the cache of tokens

    @property
    def identity(self) -> str:
        """A hash of all that decides a row's tokens."""
        # A template may print today's date, which only a rendered sample shows.
        sample = self.prompt_text([{"role": "user", "content": "q"}])
        return digest(
            self._tokenizer_identity(),
            self.template,
            self._formatter.template_with_system,
            self.system,
            self.stop_ids,
            self.start,
            sample,
        )

    def _tokenizer_identity(self) -> list[Any]:
        """Return the values that decide how the tokenizer encodes a text."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        definition = backend.to_str() if backend else self.tokenizer.get_vocab()
        return [definition, type(self.tokenizer).__name__, self.tokenizer.special_tokens_map]

    def state(self) -> dict[str, Any]:
        """Return, as JSON, the side effects of the rows rendered so far: a switch of template, and notes shown."""
        return {
            "shows_system": self._shows_system_messages(),
            "notes": self._check.report.state(),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        """Repeat the side effects in a `state`, for rows whose tokens come from the cache and are not rendered."""
        if state["shows_system"] and not self._shows_system_messages():
            self._formatter.allow_system_messages()
        self._check.report.join(state["notes"])

    def _shows_system_messages(self) -> bool:
        return self.template == self._formatter.template_with_system
