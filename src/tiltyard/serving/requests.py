"""A request in OpenAI's shape, checked and turned into what the model is asked."""

import json
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tiltyard.core.errors import TiltyardError
from tiltyard.core.settings import explain
from tiltyard.data.attachments import Attacher
from tiltyard.data.files.records import TOO_DEEP, too_deep
from tiltyard.data.messages import BadRow, as_text, conversation, tool_list
from tiltyard.data.rows import Row, as_prompt
from tiltyard.data.schema import Schema, read_schema
from tiltyard.serving.settings import MAX_CHOICES, MAX_SCHEMA_BYTES

# Ignoring one of these would give another answer than was asked for.
_UNSUPPORTED = ("frequency_penalty", "presence_penalty", "logit_bias", "echo", "suffix", "functions", "audio")
_Stop = Annotated[str, Field(min_length=1, max_length=200)]


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        kind = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}.get(status)
        error = {"message": message, "type": kind or "invalid_request_error", "param": param, "code": code}
        self.status, self.body = status, {"error": error}


class Options(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, hide_input_in_errors=True)

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=10**6)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: dict[str, Any] = {}
    logprobs: bool | Annotated[int, Field(ge=0, le=20)] = False
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: dict[str, Any] = {}
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"


@dataclass
class Asked:
    """A chat has one row. A completion has a row for each prompt, with its `text`."""

    body: dict[str, Any]
    options: Options
    rows: list[Row]
    schema: Schema | None = None
    callable: list[dict[str, Any]] | None = None
    """The tools that an answer may call, of those that the prompt shows."""

    @property
    def must_call(self) -> bool:
        return bool(self.callable) and self.options.tool_choice != "auto"

    @property
    def alternatives(self) -> int | None:
        """How many likeliest tokens to give beside each one. None where no log-probabilities are wanted."""
        wanted = self.options.logprobs
        return None if wanted is False else self.options.top_logprobs if wanted is True else wanted


def read_request(content: bytes, chat: bool) -> Asked:
    try:
        body = json.loads(content)
        if not isinstance(body, dict) or too_deep(body):
            raise Refusal(TOO_DEEP if isinstance(body, dict) else "The body must be a JSON object.")
        as_text(body)
        options = Options.model_validate({key: value for key, value in body.items() if value is not None})
        for name in (name for name in _UNSUPPORTED if body.get(name)):
            raise Refusal(f"{name} is not supported. Leave it out.", param=name)
        if len(json.dumps([body.get("tools"), options.response_format])) > MAX_SCHEMA_BYTES:
            raise Refusal(f"The tools and the schema are over the limit of {MAX_SCHEMA_BYTES:,} bytes.")
        asked = _chat(body, options) if chat else _completion(body, options)
        return replace(asked, schema=_schema(options.response_format))
    except ValidationError as error:
        raise Refusal(explain(error), param=str(error.errors()[0]["loc"][0])) from error
    except (BadRow, TiltyardError) as error:
        raise Refusal(str(error)) from error
    except (ValueError, RecursionError) as error:
        raise Refusal("The body is not valid JSON.") from error


def _chat(body: dict[str, Any], options: Options) -> Asked:
    if not isinstance(body.get("messages"), list) or not body["messages"]:
        raise Refusal("messages must be a list of at least one message.", param="messages")
    tools, choice = tool_list(body.get("tools")) if options.tool_choice != "none" else None, options.tool_choice
    if not all(
        isinstance(one["function"], dict) and isinstance(one["function"].get("name"), str) for one in tools or ()
    ):
        raise Refusal("Each tool needs a function with a name.", param="tools")
    named = choice.get("function") if isinstance(choice, dict) else None
    chosen = [
        one
        for one in tools or ()
        if not isinstance(choice, dict) or (isinstance(named, dict) and named.get("name") == one["function"]["name"])
    ]
    if choice not in ("auto", "none") and not chosen:
        raise Refusal("tool_choice names no tool of this request.", param="tool_choice")
    row = replace(as_prompt(conversation(body["messages"], images=True)), tools=tools, where="The request")
    Attacher().attach(row)
    return Asked(body, options, [row], callable=chosen or None)


def _completion(body: dict[str, Any], options: Options) -> Asked:
    prompts = [given] if isinstance(given := body.get("prompt"), str) else given
    if not isinstance(prompts, list) or not prompts or not all(isinstance(one, str) for one in prompts):
        raise Refusal("prompt must be a text, or a list of texts.", param="prompt")
    return Asked(body, options, [Row("The request", text=one) for one in prompts])


def _schema(wanted: dict[str, Any]) -> Schema | None:
    kind, inner = wanted.get("type", "text"), wanted.get("json_schema")
    if kind in ("text", "json_object"):
        return None if kind == "text" else {"type": "object"}
    # Only an object is read, since a text would be taken for the name of a file.
    if kind != "json_schema" or not isinstance(inner, dict) or not isinstance(inner.get("schema"), dict):
        raise Refusal(
            "response_format must be text, json_object, or json_schema with a schema.", param="response_format"
        )
    return read_schema(inner["schema"])
