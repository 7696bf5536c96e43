"""What passes between the routes and the thread that owns the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tiltyard.core.errors import TiltyardError, first_line
from tiltyard.serving.choices import Choice
from tiltyard.serving.notices import Notice
from tiltyard.serving.requests import ApiError

_FAULTS = Notice()


class Piece(NamedTuple):
    """More text of one choice, and whether that choice ends with it."""

    choice: Choice
    text: str
    last: bool


Event = Piece | ApiError


@dataclass(eq=False)
class PendingRequest:
    """A request that awaits its answer, as the model's thread sees it."""

    emit: Callable[[Event], object]
    """Sends a piece or an error to the request's route. It is called in the model's thread."""
    cancelled: bool = False
    """Whether the request is over, so that no more work should be spent on it."""

    def fail(self, error: BaseException) -> None:
        """End the request with an error."""
        self.cancelled = True
        self.emit(as_api_error(error))


def as_api_error(error: BaseException) -> ApiError:
    """Return what the client is told of an error. One that nobody foresaw is the server's fault, and is reported."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, TiltyardError):
        return ApiError(str(error))
    _FAULTS.warn(f"a request failed: {type(error).__name__}: {first_line(error)}.")
    return ApiError("The server failed on this request. Send it again.", status=500)


def unavailable(reason: str) -> ApiError:
    """Return the 503 of a server that cannot answer now."""
    api_error = ApiError(reason, status=503, code="unavailable")
    api_error.body["error"]["type"] = "server_error"
    return api_error
