"""A conversation's turns are not tied to one pod, as that would flatter the prefix cache."""

import json
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise

from support import pods_site
from support.scripted import events_for, scripted

TURNS, CONVERSATIONS = 8, 8


class Visits:
    """Where each turn of each conversation went."""

    def __init__(self, place):
        self._place, self._places = place, defaultdict(list)

    def __call__(self, handler, body):
        self._places[body["messages"][0]["content"]].append(self._place(handler))
        handler.stream(events_for(body))

    def share_that_stayed(self):
        conversations = [places for places in self._places.values() if len(places) == TURNS]
        assert len(conversations) == CONVERSATIONS
        stayed = [before == after for places in conversations for before, after in pairwise(places)]
        return sum(stayed) / len(stayed)


def converse(urls, pods):
    spec = {
        "targets": [{"name": "t", "service": {"name": "llm"}}],
        "workload": {"promptTokens": 50, "outputTokens": 3, "conversation": {"turns": TURNS}},
        "load": {"warmup": "0s", "maxAttempts": 1, "stages": [{"concurrency": 2, "requests": CONVERSATIONS}]},
    }
    command = [sys.executable, "-P", pods_site.__file__, json.dumps(spec), json.dumps({"urls": urls, "pods": pods})]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and not json.loads(done.stdout)["error"], done.stdout + done.stderr


def test_turns_spread_over_the_pods_of_a_headless_service():
    visits = Visits(lambda handler: handler.server.url)
    with scripted(visits) as one, scripted(visits) as two:
        converse([one.url, two.url], {"one": one.url, "two": two.url})
    assert visits.share_that_stayed() < 0.9  # Half is expected, and this is four standard deviations more.


def test_behind_a_plain_service_each_turn_takes_another_connection_and_so_any_pod():
    visits = Visits(lambda handler: handler.connection)
    with scripted(visits) as service:
        converse([service.url], {"one": service.url, "two": service.url})
    assert visits.share_that_stayed() == 0
