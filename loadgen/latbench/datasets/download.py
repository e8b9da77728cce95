"""Copies a URL to standard output. It runs as its own process, because fsspec's event loop cannot run under gevent."""

import shutil
import sys
from http.client import responses
from typing import Any

import aiohttp
import fsspec

SILENCE_S = 60
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}


def _open(protocol: str, url: str) -> Any:
    # Not fsspec.open, which reads "?" and "*" as wildcards and "::" as a chain of file systems.
    if protocol in _PACKAGES:
        return fsspec.filesystem(protocol).open(url)
    client = {"trust_env": True, "timeout": aiohttp.ClientTimeout(connect=SILENCE_S, sock_read=SILENCE_S)}
    # One streamed GET of the URL as written, which is all that a signed URL allows. A size stops the HEAD request.
    return fsspec.filesystem(protocol, client_kwargs=client, encoded=True).open(url, block_size=0, size=1)


def main(url: str) -> None:
    protocol = url.partition("://")[0]
    try:
        with _open(protocol, url) as remote:
            shutil.copyfileobj(remote, sys.stdout.buffer, 2**20)
    except ImportError:
        sys.exit(f"{protocol}:// URLs need another package: pip install {_PACKAGES[protocol]}")
    except FileNotFoundError:
        sys.exit("the server has no such file")
    except aiohttp.ClientResponseError as error:
        sys.exit(f"the server answered {error.status} {responses.get(error.status, '')}")
    except aiohttp.ClientConnectorError as error:
        sys.exit(f"{error}; check the URL, and that a NetworkPolicy or firewall allows the download")
    except (aiohttp.ClientError, ValueError) as error:
        sys.exit(type(error).__name__)  # Its text can quote the URL or the server, and so a password or a signature.
    except Exception as error:  # Each store's client has errors of its own.
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))


if __name__ == "__main__":
    main(sys.argv[1])
