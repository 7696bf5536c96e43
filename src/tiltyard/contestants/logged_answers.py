"""Read the answer that a paid model gave in a request log, so that it need not be asked again."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tiltyard.contestants.endpoints.replies import Completion, read_completion
from tiltyard.data.rows.request_logs import is_own_answer, request_in, response_in


def logged_completion(fields: dict[str, Any], as_label: bool, model: str | None = None) -> Completion | None:
    """Return the answer in a logged call, or None if it has none or a served model gave it itself.

    `as_label` takes a label out of the object that the request's schema put around it. With a `model`, only the answer
    of an endpoint's model of that name counts.
    """
    request = request_in(fields)
    response = response_in(fields) if request else None
    if not (request and response and response.get("choices")) or is_own_answer(fields):
        return None
    if model and not _is_from(model, request, response):
        return None
    choice = response["choices"][0]
    # The reader of rows has already dropped the calls that did not finish.
    finished = {"message": choice.get("message") or {"content": choice.get("text")}, "finish_reason": "stop"}
    completion = read_completion(response | {"choices": [finished]}, max_tokens=0, estimated_input_tokens=0)
    if not isinstance(completion, Completion):
        return None
    return replace(completion, text=bare_label(completion.text, request)) if as_label else completion


def bare_label(text: str, request: dict[str, Any]) -> str:
    """Return a label without the object that the request's schema put around it, if it has a schema."""
    has_schema = "json_schema" in (request.get("response_format") or ())
    return only_field(text) if has_schema else text


def only_field(text: str) -> str:
    """Return the value in a JSON object of one field, which is how a schema makes an endpoint give a label.

    Any other text is returned as it is.
    """
    with suppress(ValueError, AttributeError, RecursionError):
        (value,) = json.loads(text).values()
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text


def _is_from(model: str, request: dict[str, Any], response: dict[str, Any]) -> bool:
    """Return whether a call went to this model. A response may add a date to its name."""
    if re.fullmatch(rf"{re.escape(model)}(-\d[\d-]{{3,}})?", str(response.get("model"))):
        return True
    # A served model's fallback has a name of its own, whatever the client asked for.
    return request.get("model") == model and "model_confidence" not in response
