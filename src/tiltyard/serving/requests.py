"""A request in OpenAI's shape, checked and turned into what the model is asked."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tiltyard.contestants.grammar.rules import ToolRules
from tiltyard.core.errors import TiltyardError
from tiltyard.core.settings import explain
from tiltyard.data.answers.schema import Schema
from tiltyard.data.files.records import TOO_DEEP, too_deep
from tiltyard.data.images.attachments import Attacher
from tiltyard.data.rows.messages import BadRow, as_text, conversation, tool_list, unpack
from tiltyard.data.rows.row import Row, as_prompt
from tiltyard.serving import fields
from tiltyard.serving.schemas import AnswerFormat, check_limits, read_format, read_tools
from tiltyard.serving.settings import MAX_CHOICES

MAX_MESSAGES = 2048
MAX_PROMPTS = 2048
MAX_TOOLS = 128
TOKEN_IDS = "token_ids"
"""The field of a row whose prompt came as token ids. Its `text` is empty until a model's tokenizer decodes them."""
_Stop = Annotated[str, Field(max_length=200)]


class ApiError(Exception):
    """An error for the client, with its HTTP status and its body in OpenAI's shape."""

    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        kind = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}.get(status)
        error = {"message": message, "type": kind or "invalid_request_error", "param": param, "code": code}
        self.status = status
        self.body = {"error": error}


class Options(BaseModel):
    """The fields of a request that say how to answer. `fields` lists all that a request may hold."""

    model_config = ConfigDict(allow_inf_nan=False, hide_input_in_errors=True)

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=10**6)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: dict[str, Any] = {}
    logprobs: bool | Annotated[int, Field(ge=0, le=20)] = False
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: dict[str, Any] = {}
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none"] | None = None

    @property
    def stops(self) -> list[str]:
        """The texts that end an answer. An empty one ends none."""
        listed = [self.stop] if isinstance(self.stop, str) else self.stop
        return [stop for stop in listed if stop]

    @property
    def sampling_overrides(self) -> dict[str, Any]:
        """The server's sampling settings that this request changes, under the server's names for them."""
        values = {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": 0 if self.top_k == -1 else self.top_k,  # vLLM's -1 also means no limit.
        }
        return {name: value for name, value in values.items() if value is not None}


@dataclass
class CompletionRequest:
    """A checked request. A chat has one row. A completion has a row for each prompt, with its `text`."""

    body: dict[str, Any]
    options: Options
    rows: list[Row]
    answer_format: AnswerFormat | None = None
    callable_tools: list[dict[str, Any]] | None = None
    """The tools that an answer may call, of those that the prompt shows."""
    tool_rules: ToolRules | None = None
    must_call: bool = False
    one_call: bool = False
    """Whether an answer may make one call at most."""

    @property
    def schema(self) -> Schema | None:
        """The JSON Schema of the request's `response_format`, if it has one."""
        return self.answer_format.checker.schema if self.answer_format else None

    @property
    def alternatives(self) -> int | None:
        """How many likeliest tokens to give beside each one. None where no log-probabilities are wanted."""
        wanted = self.options.logprobs
        if wanted is False:
            return None
        return self.options.top_logprobs if wanted is True else max(wanted, self.options.top_logprobs)


def read_request(body: dict[str, Any], chat: bool) -> CompletionRequest:
    """Return what the body of a chat or a completion asks for. Raises an `ApiError` that names the field at fault."""
    for name in fields.unsupported_fields(body, fields.CHAT if chat else fields.COMPLETION):
        raise ApiError(f"{name[:200]} is not supported. Leave it out.", code="unsupported_parameter", param=name[:200])
    try:
        options = Options.model_validate({key: value for key, value in body.items() if value is not None})
    except ValidationError as error:
        raise ApiError(explain(error), param=str(error.errors()[0]["loc"][0])) from error
    if options.top_logprobs and options.logprobs is False:
        raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")

    with _blaming("tools"):
        tools = _tools(body)
    with _blaming("response_format" if options.response_format else "tools"):
        check_limits(options.response_format, tools)
    request = _chat(body, options, tools) if chat else _completion(body, options)
    with _blaming("response_format"):
        request.answer_format = read_format(options.response_format)
    return request


@contextmanager
def _blaming(param: str | None) -> Iterator[None]:
    """Turn an error of bad input into an `ApiError` that names the field `param`."""
    try:
        yield
    except (BadRow, TiltyardError) as error:
        raise ApiError(str(error), param=param) from error


def parse_body(content: bytes) -> dict[str, Any]:
    """Return the JSON object in the body of a request to any route."""
    try:
        body = json.loads(content)
        json.dumps(body, allow_nan=False)  # Python reads NaN, which could come back in a reply or a log.
    except (ValueError, RecursionError) as error:
        raise ApiError("The body is not valid JSON.") from error
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    if too_deep(body):
        raise ApiError(TOO_DEEP)
    with _blaming(None):
        as_text(body)
    return body


def _tools(body: dict[str, Any]) -> list[dict[str, Any]]:
    tools = tool_list(body.get("tools")) or []
    if len(tools) > MAX_TOOLS:
        raise BadRow(f"A request may offer {MAX_TOOLS} tools.")
    if not all(map(_name_of, tools)):
        raise BadRow("Each tool needs a function with a name.")
    return tools


def _name_of(tool: Any) -> str | None:
    function = tool.get("function") if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


def _chat(body: dict[str, Any], options: Options, tools: list[dict[str, Any]]) -> CompletionRequest:
    history = body.get("messages")
    if not isinstance(history, list) or not 0 < len(history) <= MAX_MESSAGES:
        raise ApiError(
            f"messages must be a list of at least one message, and at most {MAX_MESSAGES:,}.", param="messages"
        )
    if options.tool_choice == "none":
        tools = []
    mode, chosen = _tool_choice(options.tool_choice, tools)
    with _blaming("messages"):
        messages = conversation([_readable(message) for message in history], images=True)
        row = replace(as_prompt(messages), tools=tools or None, where="The request")
        Attacher().attach(row)
    request = CompletionRequest(body, options, [row], callable_tools=chosen or None)
    request.must_call = mode in ("required", "function")
    request.one_call = mode == "function" or not options.parallel_tool_calls
    with _blaming("tools"):
        request.tool_rules = read_tools(chosen) if chosen else None
    return request


def _tool_choice(choice: str | dict[str, Any], tools: list[dict[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
    """Return the mode, which is `none`, `auto`, `required` or `function`, and the tools that may be called."""
    if isinstance(choice, str):
        mode = choice
        named = tools
    elif choice.keys() == {"type", "allowed_tools"} and choice["type"] == "allowed_tools":
        allowed = choice["allowed_tools"] if isinstance(choice["allowed_tools"], dict) else {}
        mode = allowed.get("mode", "")
        named = allowed.get("tools", [])
        if mode not in ("auto", "required") or not isinstance(named, list):
            raise ApiError("allowed_tools needs a list of tools, and the mode auto or required.", param="tool_choice")
    elif choice.get("type", "function") == "function" and choice.get("allowed_tools") is None:
        mode = "function"
        named = [choice]
    else:
        raise ApiError("tool_choice must be none, auto, required, a function or allowed_tools.", param="tool_choice")
    names = set(map(_name_of, named))
    if names - set(map(_name_of, tools)) or (mode in ("required", "function") and not names):
        raise ApiError("tool_choice names no tool of this request.", param="tool_choice")
    return mode, [tool for tool in tools if _name_of(tool) in names]


def _readable(message: Any) -> Any:
    """Return a message of the history as the reader of rows takes it.

    A model's earlier turn is history even where it would be a bad row to train on: a refusal, or a malformed call.
    """
    if not isinstance(message, dict):
        return message
    message = dict(message)
    if isinstance(message.get("content"), list):
        message["content"] = [_readable_part(part) for part in message["content"]]
    if message.get("refusal") and not message.get("content"):
        message["content"] = message["refusal"]
    if isinstance(message.get("tool_calls"), list):
        message["tool_calls"] = [_readable_call(call) for call in message["tool_calls"]]
    if message.get("function_call"):
        message["function_call"] = _readable_call(message["function_call"])
    return message


def _readable_part(part: Any) -> Any:
    if not isinstance(part, dict) or not isinstance(part.get("type", "text"), str):
        raise BadRow("each part of a message's content must be an object whose type is a text.")
    return {"type": "text", "text": part.get("refusal")} if part.get("type") == "refusal" else part


def _readable_call(call: Any) -> Any:
    """Return a call whose arguments are an object, as many templates need. Any others are kept under one key."""
    if not isinstance(call, dict):
        return call
    if isinstance(call.get("function"), dict):
        return call | {"function": _readable_call(call["function"])}
    arguments = call.get("arguments")
    try:
        is_object = isinstance(unpack(arguments, "the arguments"), dict | None)
    except BadRow:
        is_object = False
    return call if is_object else call | {"arguments": {"malformed_arguments": arguments}}


def _completion(body: dict[str, Any], options: Options) -> CompletionRequest:
    prompt = body.get("prompt")
    prompts = [prompt] if isinstance(prompt, str) or _is_token_ids(prompt) else prompt
    if isinstance(prompts, list) and 0 < len(prompts) <= MAX_PROMPTS:
        if all(isinstance(text, str) for text in prompts):
            return CompletionRequest(body, options, [Row("The request", text=text) for text in prompts])
        if all(map(_is_token_ids, prompts)):
            rows = [Row("The request", text="", fields={TOKEN_IDS: ids}) for ids in prompts]
            return CompletionRequest(body, options, rows)
    message = f"prompt must be a text, a list of token ids, or a list of at most {MAX_PROMPTS:,} of either."
    raise ApiError(message, param="prompt")


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int and token >= 0 for token in value)
