"""Failures whose message is written for the user, and is shown without a traceback."""

_MAX_SHOWN_FAULTS = 7


class StartError(Exception):
    """A command cannot start or go on. The message gives the cause and what to do."""


class CheckpointError(StartError):
    """A model's weights cannot be loaded.

    The message lists the first few faults. `problems` has the same lines with every fault.
    """

    def __init__(self, heading: str, faults: list[str], fix: str) -> None:
        fault_lines = [f"  {fault}" for fault in faults]
        shown_lines = fault_lines[:_MAX_SHOWN_FAULTS]
        hidden_count = len(fault_lines) - len(shown_lines)
        if hidden_count:
            shown_lines.append(f"  and {hidden_count} more, which `kvrelay plan` lists")
        super().__init__("\n".join([heading, *shown_lines, fix]))
        self.problems = [heading, *fault_lines, fix]


class RequestError(Exception):
    """A request is wrong as it was sent. The message names the field or the limit."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # the field that is at fault
        self.code = code  # a name for programs to match, such as "context_length_exceeded"


class UnknownModelError(RequestError):
    """A request names a model that is not served."""


class DuplicateRequestError(RequestError):
    """A request's id belongs to one that is still running."""


class UnavailableError(Exception):
    """A valid request cannot be served now, and may succeed if it is sent again."""


class BrokenFeedError(UnavailableError):
    """A gateway's call named a feed that this router does not have, so it was not taken up."""


class RouterStoppingError(UnavailableError):
    """A router has drained for as long as it may. The request should be resumed on another."""


class CannotResumeError(Exception):
    """A router would continue a resumed request with another reply than the one that has begun."""


class OverloadedError(Exception):
    """There is no room for a valid request now. It should be sent again after a pause."""

    retry_after_s = 1


class DeadlineError(Exception):
    """A request ran out of time, or its reader stopped reading."""


class ModelError(Exception):
    """The model gave no usable result for a request."""
