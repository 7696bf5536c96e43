"""A log of calls to an OpenAI-compatible API, with a `request` and its `response` in each row."""

from typing import Any

from tiltyard.data.files.records import column_key
from tiltyard.data.rows.messages import BadRow, unpack


class NoAnswer(Exception):
    """The call failed, was refused or was cut short, so there is nothing in it to learn."""


def request_in(fields: dict[str, Any]) -> dict[str, Any] | None:
    request = next((cell for name, cell in fields.items() if column_key(name) == "request"), None)
    if isinstance(request, str) and not (request.lstrip().startswith("{") and "model" in request):
        return None
    request = _body(unpack(request, "the request"))
    return request if isinstance(request, dict) and request.keys() & {"messages", "prompt"} else None


def as_columns(fields: dict[str, Any]) -> dict[str, Any]:
    """The usual columns in place of those two. Any other row is returned as it is."""
    if not (request := request_in(fields)):
        return fields
    others = {name: cell for name, cell in fields.items() if column_key(name) not in ("request", "response")}
    found = others | {"prompt": request.get("messages") or request.get("prompt"), "tools": request.get("tools")}
    response = next((cell for name, cell in fields.items() if column_key(name) == "response"), None)
    if response is None:
        return found
    said = _answer_in(response)
    return found | {"completion": [{"role": "assistant"} | said] if isinstance(said, dict) else said}


def is_answered(response: Any) -> bool:
    """Whether the call succeeded. A malformed response counts, so that reading it gives its own error."""
    try:
        _answer_in(response)
    except NoAnswer:
        return False
    except BadRow:
        return True
    return True


def _answer_in(response: Any) -> Any:
    """Return the message or the text of the first choice."""
    response = _body(unpack(response, "the response"))
    try:
        choice = (response.get("choices") or [{}])[0]
        said = choice.get("message") or choice.get("text")
        refused = isinstance(said, dict) and said.get("refusal")
    except (AttributeError, LookupError, TypeError) as error:
        raise BadRow("the response must be an object with `choices`, as the API returns it.") from error
    if not said or refused or choice.get("finish_reason") in ("length", "content_filter", "error"):
        raise NoAnswer
    return said


def _body(part: Any) -> Any:
    """The batch API puts each inside an envelope."""
    return part["body"] if isinstance(part, dict) and isinstance(part.get("body"), dict) else part
