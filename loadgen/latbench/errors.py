"""The two errors that end a run without a verdict on the server. Their messages are written for users."""

from latbench.reasons import FaultReason


class BadInput(Exception):
    """The manifest, or a file or variable that it names, is wrong."""


class CannotMeasure(Exception):
    """The target or its environment keeps a measurement from being made."""

    def __init__(self, reason: FaultReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
