import json

import pytest

from latbench.protocol.reply import Reply

NOW_NS = 784_111_777 * 10**9  # Sun, 06 Nov 1994 08:49:37 GMT


def refusal(body=b"", headers=""):
    reply = Reply(True, 16)
    reply.feed(f"HTTP/1.1 429 No\r\n{headers}content-length: {len(body)}\r\n\r\n".encode() + body, NOW_NS)
    return reply


@pytest.mark.parametrize(
    ("headers", "wait_s"),
    [
        ("", None),
        ("Retry-After: 7\r\n", 7),
        ("Retry-After: 0.5\r\n", 0.5),
        ("Retry-After: 1\r\nretry-after-ms: 250\r\n", 0.25),
        ("Retry-After: 1\r\nretry-after-ms: soon\r\n", 1),
        ("Retry-After: Sun, 06 Nov 1994 08:50:07 GMT\r\n", 30),
        ("Retry-After: Sun Nov  6 08:50:07 1994\r\n", 30),
        ("Retry-After: Sun, 06 Nov 1994 08:00:00 GMT\r\n", 0),
        *[(f"Retry-After: {value}\r\n", None) for value in ("-1", "nan", "inf", "later", "é", "")],
    ],
)
def test_the_wait_that_a_server_asks_for_is_read(headers, wait_s):
    assert refusal(headers=headers).retry_after_s == wait_s


def test_a_routers_error_carries_the_providers_own_message():
    error = {"message": "Provider returned error", "metadata": {"raw": "max_output_tokens must be at least 16"}}
    message = refusal(json.dumps({"error": error}).encode()).error[1]
    assert message == "Provider returned error: max_output_tokens must be at least 16"


def test_an_html_error_page_is_reduced_to_its_text():
    page = (
        b"<!DOCTYPE html><html><head><title>502 Bad Gateway</title><style>h1 {color: red}</style></head>\r\n"
        b"<body><h1>502 Bad Gateway</h1><script>track()</script><hr><center>nginx &amp; co</center><!-- pad --></body>"
    )
    assert refusal(page).error[1] == "502 Bad Gateway nginx & co"
