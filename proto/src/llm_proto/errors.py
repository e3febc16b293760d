"""The errors whose messages are written for users."""


class InvalidRequest(ValueError):
    """A request that cannot be served as it stands. `field` names the part at fault."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code

    def renamed(self, field: str) -> "InvalidRequest":
        """Copy the error for an API that has another name for the field."""
        message = str(self)
        if message.startswith(tuple(f"{self.field}{mark}" for mark in ":.[")):
            message = field + message.removeprefix(self.field or "")
        return InvalidRequest(message, field, self.code)


class Unavailable(Exception):
    """A good request that cannot be served now; a retry may succeed."""

    def __init__(self, message: str, reason: str = "no_worker", retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.reason = reason  # no_worker, queue_full or slo
        self.retry_after = retry_after  # in seconds


class SetupError(Exception):
    """The model, the settings or the machine rule out a start."""
