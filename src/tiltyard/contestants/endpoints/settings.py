"""Where an endpoint is reached. A key comes only from the environment, so that no settings record can hold one."""

import os
import re
from contextlib import suppress
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from tiltyard.core.errors import TiltyardError
from tiltyard.core.settings import Settings

_OPENROUTER_URL = "https://openrouter.ai/api/v1"
# This variable names a stand-in for OpenRouter, such as a proxy.
_OPENROUTER_URL_VARIABLE = "ALBEDO_JUDGE_OPENROUTER_BASE_URL"
_OPENROUTER_KEY_VARIABLES = ("ALBEDO_JUDGE_OPENROUTER_API_KEY", "OPENROUTER_API_KEY")
_URL = re.compile(
    r"https?://(\[[\da-f:.]+\]|[\w-]{1,63}(\.[\w-]{1,63})*\.?)(:\d+)?(/[^\s\x00-\x1f?#]*)?", re.IGNORECASE
)


def is_address(url: str) -> bool:
    """Return whether a URL is valid and has no password or query, either of which might carry a key into a log."""
    with suppress(ValueError):
        return bool(_URL.fullmatch(url)) and urlsplit(url).port != 0
    return False


class EndpointSettings(Settings):
    """Which endpoint and model to call, and how patiently."""

    base_url: str | None = None
    """An OpenAI-compatible endpoint, such as http://localhost:8080/v1. Default: OpenRouter."""
    judge_model: str = "z-ai/glm-5.2"
    """The judge, as the endpoint names it."""
    concurrency: int = Field(8, ge=1, le=128)
    """Calls in flight at once."""
    retries: int = Field(5, ge=0)
    """How often a call is repeated after a rate limit, a server error or a lost connection."""
    timeout: float = Field(300, gt=0)
    """Seconds to wait for a reply."""
    reply_tokens: int = Field(20_000, ge=1)
    """The most tokens in a reply."""
    json_schema: bool = True
    """Have the endpoint enforce each reply's schema. Replies are checked either way."""

    @field_validator("base_url")
    @classmethod
    def _checked_url(cls, url: str | None, name: str = "--base-url") -> str | None:
        """Return a URL if it is valid. `name` is the flag or variable that it came from."""
        if url is not None and not is_address(url):  # It is not quoted, since it may hold a password.
            raise TiltyardError(f"{name} must be an address like http://localhost:8080/v1, with no key in it.")
        return url

    @field_validator("judge_model")
    @classmethod
    def _checked_model_name(cls, model: str) -> str:
        if re.search(r"://|\?.*=", model):  # A model's name is stored and shown, so it must hold no key.
            raise TiltyardError("A model's name at an endpoint holds no address and no query. Give the name alone.")
        return model

    @property
    def url(self) -> str:
        """The base URL that requests go to."""
        url = self.base_url
        if not url:
            stand_in = os.environ.get(_OPENROUTER_URL_VARIABLE) or None
            url = self._checked_url(stand_in, _OPENROUTER_URL_VARIABLE) or _OPENROUTER_URL
        return url.rstrip("/").removesuffix("/chat/completions")

    @property
    def openrouter(self) -> bool:
        """Whether the endpoint is OpenRouter, or the stand-in for it that the environment names."""
        return not self.base_url or urlsplit(self.url).hostname == urlsplit(_OPENROUTER_URL).hostname

    def key(self, role: str) -> str | None:
        """Return the key for a role from the environment, or None, since a local server may need none.

        OpenRouter's keys are never sent to another endpoint.
        """
        variables = [f"TILTYARD_{role.upper()}_API_KEY"]
        if self.openrouter:
            variables += _OPENROUTER_KEY_VARIABLES
        values = (os.environ.get(variable, "").strip() for variable in variables)
        key = next((value for value in values if value), None)
        if self.openrouter and not key:
            raise TiltyardError("OpenRouter needs a key. Set OPENROUTER_API_KEY, or name another endpoint.")
        if key and not (key.isascii() and key.isprintable()):
            raise TiltyardError(f"The key holds a character that no key has. Check {' and '.join(variables)}.")
        return key
