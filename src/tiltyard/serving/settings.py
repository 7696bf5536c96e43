"""The settings of `serve`, and its limits."""

import ipaddress
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from tiltyard.arena.settings import Price, Tolerance
from tiltyard.contestants.settings import AnswerSettings
from tiltyard.core.settings import Settings

# The environment variable that holds the key which clients must send.
KEY = "TILTYARD_SERVE_API_KEY"
MAX_BODY_BYTES = 2**20
MAX_IMAGE_BODY_BYTES = 2**24
MAX_PROXIED_BODY_BYTES = 2**26
MAX_SCHEMA_BYTES = 2**16
MAX_CHOICES = 16


def is_loopback(host: str) -> bool:
    """Return whether a host's name or address is this machine's own, which no other can reach."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class _Serving(Settings):
    """The settings that only `serve` has. They are a base class so that they come first in its help."""

    model: str | Path | None = None
    """A Hub id, a model or adapter folder, or a recipe's folder, whose king is then served.
    With none, every request is passed to --fallback."""
    port: int = Field(8000, ge=0, le=65535)
    """0 takes any free port."""
    host: str = "127.0.0.1"
    """The address to listen on. Any other needs a key in TILTYARD_SERVE_API_KEY, or --allow-anyone."""
    allow_anyone: bool = False
    """Listen beyond this machine with no key."""
    fallback: str | None = None
    """An endpoint, as URL#MODEL, that answers when the model is unsure. Its key is TILTYARD_FALLBACK_API_KEY."""
    fallback_system: str | None = None
    """The fallback's own system prompt: a text, or @FILE."""
    min_confidence: float | None = Field(None, ge=0, le=1)
    """Pass a request to the fallback when the answer's probability is below this.
    Default: the threshold that `distill --tolerance` proved for the model."""
    audit: float | None = Field(None, ge=0, le=1)
    """The share of the model's answers to check against the fallback's. Default: 0.05 with a tolerance, or else 0."""
    tolerance: Tolerance = None
    """The share of requests on which the model may differ from the fallback. Default: the one that was proven."""
    fallback_price: Price = None
    """What a million of the fallback's tokens cost, as IN,OUT. Default: the --teacher-price of `distill`."""
    log: Path | None = None
    """Add each request and its response to this JSON Lines file, which `distill` and `sft` read."""
    max_queue: int = Field(256, ge=1)
    """The most requests that the model may have under way or waiting. Further ones get a 429."""


class ServeSettings(AnswerSettings, _Serving):
    """The settings of `serve`."""

    max_new_tokens: int = Field(512, ge=1)
    """The most tokens in an answer, where the request names no limit."""

    @model_validator(mode="after")
    def _require_a_fallback(self) -> Self:
        if self.fallback is not None:
            return self
        if self.model is None:
            raise ValueError("give a --model to serve, or a --fallback to pass every request to")
        for name in ("min_confidence", "audit", "tolerance"):
            if getattr(self, name) is not None:
                raise ValueError(f"--fallback and --{name.replace('_', '-')} go together. Give both")
        return self
