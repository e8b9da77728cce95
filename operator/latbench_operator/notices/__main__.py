"""Posts a test notice from the operator's pod: `python -m latbench_operator.notices [CHANNEL...]`."""

import sys
import uuid

from latbench_operator.notices.notice import Notice
from latbench_operator.notices.slack import slack_message
from latbench_operator.notices.webhook import post
from latbench_operator.settings import Channel, NoticeSettings, settings_from_environment


def _test(settings: NoticeSettings, channel: Channel) -> bool:
    namespaces = ", ".join(channel.namespaces) or "all"
    finding = f"Channel {channel.name} works. Its events: {', '.join(channel.events)}. Its namespaces: {namespaces}."
    notice = Notice(title="A test notice from latbench", findings=[finding])
    failure = post(settings, channel, slack_message(notice), f"test-{uuid.uuid4()}")
    print(f"{channel.name}: {failure.cause if failure else 'posted'}")
    return not failure


def main() -> None:
    settings = settings_from_environment().notices
    channels = {channel.name: channel for channel in settings.channels}
    if not channels:
        sys.exit("there is no channel; add one to the chart's value notices.channels")
    if unknown := [name for name in sys.argv[1:] if name not in channels]:
        sys.exit(f"there is no channel {unknown[0]}; name one of: {', '.join(channels)}")
    results = [_test(settings, channels[name]) for name in sys.argv[1:] or channels]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
