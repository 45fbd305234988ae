"""Internal. Failures whose message is written for the user, and is shown without a traceback."""


class StartError(Exception):
    """A command cannot start or go on. The message gives the cause and what to do."""


class CheckpointError(StartError):
    """A model's weights cannot be loaded. The message has the first few of `problems`."""

    SHOWN = 7

    def __init__(self, heading: str, faults: list[str], fix: str) -> None:
        more = len(faults) - self.SHOWN
        shown = faults[: self.SHOWN] + [f"and {more} more, which `kvrelay plan` lists"] * (more > 0)
        super().__init__("\n".join([heading, *(f"  {fault}" for fault in shown), fix]))
        self.problems = [heading, *(f"  {fault}" for fault in faults), fix]


class RequestError(Exception):
    """A request is wrong as it was sent. The message names the field or the limit."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code  # as in OpenAI's errors


class UnknownModelError(RequestError):
    """A request names a model that is not served."""


class DuplicateRequestError(RequestError):
    """A request's id belongs to one that is still running."""


class UnavailableError(Exception):
    """A sound request cannot be served now, and may succeed if it is sent again."""


class OverloadedError(Exception):
    """There is no room for a sound request now. It should be sent again after a pause."""

    retry_after_s = 1


class DeadlineError(Exception):
    """A request ran out of time, or its reader stopped reading."""


class ModelError(Exception):
    """The model gave no usable result for a request."""
