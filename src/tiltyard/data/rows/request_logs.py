"""Read the calls that were made to an OpenAI-compatible API as prompts and answers.

A request log has a `request` and its `response` in each record, which `as_columns` turns into the usual columns. The
batch API keeps requests in one file and responses in others, in any order. `join_batches` first matches those by their
`custom_id`, which makes a request log of them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.records import Record, column_key
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.messages import BadRow, unpack
from tiltyard.data.rows.row import Row

_UNFINISHED_REASONS = ("length", "content_filter", "error")
_BATCH_REQUEST_KEYS = {"custom_id", "method", "url", "body"}
_BATCH_RESPONSE_KEYS = {"custom_id", "id", "response", "error"}
_OTHER_ENDPOINT = "only batch requests to /v1/chat/completions and /v1/completions are read. Convert or remove the row."


class NoAnswer(Exception):
    """The call failed, was refused or was cut short, so there is nothing in it to learn."""


def as_columns(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a logged call with `prompt`, `tools` and `completion` in place of `request` and `response`.

    Any other record's fields are returned as they are. Raises NoAnswer if the response holds no usable answer.
    """
    request = request_in(fields)
    if not request:
        return fields
    columns = {name: cell for name, cell in fields.items() if column_key(name) not in ("request", "response")}
    columns["prompt"] = request.get("messages") or request.get("prompt")
    columns["tools"] = request.get("tools")
    response = _cell(fields, "response")
    if response is not None:
        answer = _answer_in(response)
        columns["completion"] = [{"role": "assistant"} | answer] if isinstance(answer, dict) else answer
    return columns


def request_in(fields: dict[str, Any]) -> dict[str, Any] | None:
    """Return the body of the API request in a record's `request` column, or None if there is no such request."""
    cell = _cell(fields, "request")
    # A column of that name may as well hold a customer's words.
    if isinstance(cell, str) and not (cell.lstrip().startswith("{") and "model" in cell):
        return None
    request = _body(unpack(cell, "the request"))
    if isinstance(request, dict) and request.keys() & {"messages", "prompt"}:
        return request
    return None


def has_logged_answer(row: Row) -> bool:
    """Return whether a row's answer is the response of a logged call, and not one that was written beside it."""
    if not row.has_answer or row.answer_column != "completion":
        return False
    return _cell(row.fields, "response") is not None and request_in(row.fields) is not None


def is_own_answer(fields: dict[str, Any]) -> bool:
    """Return whether a logged call was answered by the model that `serve` ran, and not by its fallback."""
    return (response_in(fields) or {}).get("answered_by") == "model"


def response_in(fields: dict[str, Any]) -> dict[str, Any] | None:
    """Return the body of a logged call's response, or None if it has none."""
    response = _body(unpack(_cell(fields, "response"), "the response"))
    return response if isinstance(response, dict) else None


def _answer_in(response: Any) -> Any:
    """Return the message or the text of a response's first choice. Raises NoAnswer if it is not a whole answer."""
    response = _body(unpack(response, "the response"))
    try:
        choice = (response.get("choices") or [{}])[0]
        answer = choice.get("message") or choice.get("text")
        is_refusal = isinstance(answer, dict) and answer.get("refusal")
    except (AttributeError, LookupError, TypeError) as error:
        raise BadRow("the response must be an object with `choices`, as the API returns it.") from error
    if not answer or is_refusal or choice.get("finish_reason") in _UNFINISHED_REASONS:
        raise NoAnswer
    return answer


def _cell(fields: dict[str, Any], column: str) -> Any:
    return next((cell for name, cell in fields.items() if column_key(name) == column), None)


def _body(value: Any) -> Any:
    """Return a request or response without the wrapper that the batch API puts around it, if it has one."""
    if isinstance(value, dict) and isinstance(value.get("body"), dict):
        return value["body"]
    return value


def join_batches(records: Iterable[Record], dropped: ReadReport) -> Iterator[Record]:
    """Yield ordinary records as they are, and then a logged call for each request in the batch API's files.

    Where there are no responses at all, the calls are prompts alone.
    """
    requests: dict[str, Record] = {}
    responses: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if _is_batch_request(record.fields):
            earlier = requests.get(_custom_id(record))
            if earlier is None:
                requests[_custom_id(record)] = record
            elif earlier.fields["body"] != record.fields["body"]:
                raise _repeated_id_error(record, earlier)
            else:
                dropped.add("with a batch request that was sent before", record.where)
        elif _is_batch_response(record.fields):
            responses[_custom_id(record)].append(record)
        else:
            yield record
    yield from _matched_calls(requests, responses, dropped)


def _matched_calls(
    requests: dict[str, Record], responses: dict[str, list[Record]], dropped: ReadReport
) -> Iterator[Record]:
    """Yield each request with the response that has its `custom_id`, and count those of either kind that are alone."""
    if responses and not requests:
        first_response = next(iter(responses.values()))[0]
        raise TiltyardError(
            f"{first_response.where}: this is a batch's output, which holds no prompts. "
            "Give a folder or a quoted glob that holds the batch's input file too."
        )
    for custom_id, request in requests.items():
        fields = {"custom_id": request.fields["custom_id"], "request": request.fields["body"]}
        if request_in(fields) is None:
            yield Record(request.where, {}, fault=_OTHER_ENDPOINT)
            continue
        if custom_id in responses:
            fields["response"] = _best_response(responses[custom_id])
        elif responses:
            dropped.add("whose batch request has no response", request.where)
            continue
        yield Record(request.where, fields, arrow=request.arrow)
    for custom_id, records in responses.items():
        if custom_id not in requests:
            for record in records:
                dropped.add("whose batch response has no request", record.where)


def _best_response(records: list[Record]) -> Any:
    """Return the response that holds an answer. A request that failed may have been sent again in a later batch."""
    successes = [record for record in records if _has_succeeded(record)]
    if not successes:
        return {"error": "the request failed"}
    first, *others = successes
    for other in others:
        if other.fields["response"] != first.fields["response"]:
            raise _repeated_id_error(other, first)
    return first.fields["response"]


def _has_succeeded(record: Record) -> bool:
    """Return whether a batch response holds an answer. A malformed one counts, so that reading it gives its error."""
    if record.fields.get("error"):
        return False
    try:
        _answer_in(record.fields["response"])
    except NoAnswer:
        return False
    except BadRow:
        return True
    return True


def _is_batch_request(fields: dict[str, Any]) -> bool:
    return "custom_id" in fields and fields.keys() <= _BATCH_REQUEST_KEYS and isinstance(fields.get("body"), dict)


def _is_batch_response(fields: dict[str, Any]) -> bool:
    if "custom_id" not in fields or not fields.keys() <= _BATCH_RESPONSE_KEYS:
        return False
    return isinstance(fields.get("response"), dict) or bool(fields.get("error"))


def _custom_id(record: Record) -> str:
    return str(record.fields["custom_id"])


def _repeated_id_error(record: Record, earlier: Record) -> TiltyardError:
    return TiltyardError(
        f"{record.where}: the custom_id {_custom_id(record)[:60]!r} is also at {earlier.where}, so requests and "
        "responses cannot be matched. Give one batch at a time, or make the ids differ."
    )
