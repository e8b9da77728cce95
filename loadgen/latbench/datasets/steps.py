"""Recorded sessions as workers replay them. Workers import this, so it stays light."""

from msgspec import Struct

from latbench.datasets.rows import Skipped

NO_SOURCE = -1


class Step(Struct, array_like=True, gc=False):
    """One request of a recorded session. Its prompt is the start of another step's, and then text of its own."""

    prompt_tokens: int
    output_tokens: int
    pause_s: float = 0
    """The time from the end of the last step in `after`, or else from the start of the session."""
    after: tuple[int, ...] = ()
    """The steps that must end first, by their place in the session. All come before this one."""
    added_tokens: int = 0
    """If set, the prompt is that of the step before, the server's own reply, and so many new tokens."""
    source: int = NO_SOURCE
    """The step with whose prompt this one starts, by its place in the file."""
    shared_tokens: int = 0
    """How much of that prompt it repeats."""
    common_tokens: int = 0
    """How much of its prompt other sessions also start with, as with a system prompt."""


class RecordedSession(Struct, array_like=True):
    first_step: int
    step_count: int
    line: int
    max_parallel: int = 1
    """The most requests that it had in flight at once when it was recorded."""


class Recording(Struct):
    """What was read from a file of sessions."""

    steps: list[Step]
    sessions: list[RecordedSession]
    """Never empty."""
    total: int = 0
    """The rows in the file."""
    format: str = ""
    digest: str = ""
    skipped: list[Skipped] = []
    notes: list[str] = []

    def steps_of(self, session: RecordedSession) -> list[Step]:
        return self.steps[session.first_step : session.first_step + session.step_count]
