"""Turns the place of an archived report into an address that a browser can open. The operator never calls it."""

from urllib.parse import quote

_REPORT = "report.html"


def report_url(location: str, namespace: str, report_urls: dict[str, str]) -> str | None:
    """`location` is the run's folder. A cloud's own page asks its reader to sign in, so no link is a credential."""
    for archive in sorted(report_urls, key=len, reverse=True):
        if location.startswith(prefix := f"{archive.rstrip('/')}/"):
            site = report_urls[archive].replace("NAMESPACE", namespace).rstrip("/")
            return f"{site}/{quote(location.removeprefix(prefix))}/{_REPORT}"
    scheme, _, path = location.partition("://")
    if not path:
        return None
    bucket, _, folder = quote(path).partition("/")
    if scheme == "s3":
        return f"https://s3.console.aws.amazon.com/s3/object/{bucket}?prefix={folder}/{_REPORT}"
    return f"https://storage.cloud.google.com/{bucket}/{folder}/{_REPORT}"
