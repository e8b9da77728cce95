"""Keys that must show nowhere, for the server in echo.py."""

# Each part is long enough to count as a leak, and the characters between them are escaped in JSON and in URLs.
KEY, HEADER = 'QzCanary1/QzCanary2+QzCanary3"QzCanary4', "Token QzCanary5&QzCanary6"
FAILURES = {"HTTP 401", "HTTP 500", "HTTP 502", "HTTP 503", "ErrorEvent", "BadReply"}


def leaks(text):
    return "qzcanary" in text.lower()
