"""Faults that are reported to the user as one sentence, without a traceback."""


class LeydenError(Exception):
    """Something that the user can put right. The message names the cause."""


class CheckpointError(LeydenError):
    """A model's files are missing, damaged or of a kind that Leyden does not run."""


class RequestError(LeydenError):
    """A request that cannot be answered as it stands."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


def too_long(tokens: int, most: int, remark: str) -> RequestError:
    """Clients know an overflow by this code or by these words, and then compact their history."""
    message = f"prompt is too long: {tokens} tokens > {most} maximum ({remark})."
    return RequestError(message, "prompt", "context_length_exceeded")


class OverloadedError(LeydenError):
    """Too many requests are waiting. The same request may succeed later."""


class UnavailableError(LeydenError):
    """The server is stopping, or its engine has stopped. Another server may answer the same request."""


class EngineError(LeydenError):
    """The engine could not finish a request that was in order."""


class DeviceError(LeydenError):
    """A GPU was asked for, and cannot be used. `auto` takes the CPU instead, and gives only the cause."""

    def __init__(self, cause: str, remedy: str = "pass --device cpu") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause[0].upper()}{self.cause[1:]}: {self.remedy}."


class DeviceMemoryError(DeviceError):
    """The GPU has too little free memory."""


class DeviceFaultError(DeviceError):
    """The GPU failed while it was in use. Nothing on it can be trusted until the process is started again."""
