"""The batch API's own files: one of requests and others of responses, in any order, which `custom_id` joins."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from tiltyard.core.errors import TiltyardError
from tiltyard.data.files.records import Record
from tiltyard.data.read_report import ReadReport
from tiltyard.data.rows.request_logs import is_answered, request_in

_REQUEST_KEYS = {"custom_id", "method", "url", "body"}
_RESPONSE_KEYS = {"custom_id", "id", "response", "error"}
_OTHER_ENDPOINT = "only batch requests to /v1/chat/completions and /v1/completions are read. Convert or remove the row."


def join_batches(records: Iterable[Record], dropped: ReadReport) -> Iterator[Record]:
    """Yield other records as they are, and then a row of a request log for each of a batch's requests.

    Where there are no responses at all, the rows are prompts.
    """
    requests: dict[str, Record] = {}
    responses: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if _is_request(record.fields):
            earlier = requests.setdefault(_id_of(record), record)
            if earlier is record:
                continue
            if earlier.fields["body"] != record.fields["body"]:
                raise _ambiguous(record, earlier)
            dropped.add("with a batch request that was sent before", record.where)
        elif _is_response(record.fields):
            responses[_id_of(record)].append(record)
        else:
            yield record
    if responses and not requests:
        first = next(iter(responses.values()))[0]
        raise TiltyardError(
            f"{first.where}: this is a batch's output, which holds no prompts. "
            "Give a folder or a quoted glob that holds the batch's input file too."
        )
    for custom_id, request in requests.items():
        fields = {"custom_id": request.fields["custom_id"], "request": request.fields["body"]}
        if request_in(fields) is None:
            yield Record(request.where, {}, _OTHER_ENDPOINT)
            continue
        if custom_id in responses:
            fields["response"] = _best_response(responses[custom_id])
        elif responses:
            dropped.add("whose batch request has no response", request.where)
            continue
        yield Record(request.where, fields, arrow=request.arrow)
    for custom_id, unasked in responses.items():
        if custom_id not in requests:
            for record in unasked:
                dropped.add("whose batch response has no request", record.where)


def _is_request(fields: dict[str, Any]) -> bool:
    return "custom_id" in fields and fields.keys() <= _REQUEST_KEYS and isinstance(fields.get("body"), dict)


def _is_response(fields: dict[str, Any]) -> bool:
    if "custom_id" not in fields or not fields.keys() <= _RESPONSE_KEYS:
        return False
    return isinstance(fields.get("response"), dict) or bool(fields.get("error"))


def _id_of(record: Record) -> str:
    return str(record.fields["custom_id"])


def _best_response(records: list[Record]) -> Any:
    """Return the response that holds an answer. A request that failed may have been sent again in a later batch."""
    answered = [one for one in records if not one.fields.get("error") and is_answered(one.fields["response"])]
    for other in answered[1:]:
        if other.fields["response"] != answered[0].fields["response"]:
            raise _ambiguous(other, answered[0])
    return answered[0].fields["response"] if answered else {"error": "the request failed"}


def _ambiguous(record: Record, earlier: Record) -> TiltyardError:
    return TiltyardError(
        f"{record.where}: the custom_id {_id_of(record)[:60]!r} is also at {earlier.where}, so requests and responses "
        "cannot be matched. Give one batch at a time, or make the ids differ."
    )
