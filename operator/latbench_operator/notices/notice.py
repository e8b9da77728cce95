"""What a notice says, whatever form it is posted in."""

from latbench.reasons import Explained
from latbench.result.base import Data, Text
from latbench_operator.settings import NoticeKind


class NoticeReason(Explained):
    """The reason of an Event about a notice. It is on the schedule, or on a benchmark that no schedule started."""

    NOTICE_SENT = "NoticeSent", "A channel's webhook took the notice."
    NOTICE_FAILED = "NoticeFailed", "The notice was not posted, and will be tried again. The message says why."


class Notice(Data):
    kind: NoticeKind | None = None
    """A test notice has none."""
    title: Text
    findings: list[Text] = []
    """Each is a paragraph. They quote users and servers, and so are never markup."""
    details: list[Text] = []
    """Where the result is, and the commands to go on with."""
    report_url: str | None = None
