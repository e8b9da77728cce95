"""Copies a run's files to a folder or an object store."""

import os
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

from latbench.redaction import hide, masked_prose
from latbench.secret_names import is_secret_name

UPLOAD_S = 300
# These environment variables tell a pod where to write, and where the store's Secret is mounted.
FOLDER_VARIABLE = "LATBENCH_ARCHIVE"
SECRET_VARIABLE = "LATBENCH_ARCHIVE_SECRET"
# These take the path of a file, and not its content.
_FILE_VARIABLES = ("GOOGLE_APPLICATION_CREDENTIALS", "AWS_CA_BUNDLE")


class UploadFailed(Exception):
    """Its message is written for users, and holds no credential."""


def run_folder(root: str, name: str, started_at: datetime, run_id: str) -> str:
    """A folder for this run alone. A benchmark's folders sort by time."""
    return f"{root.rstrip('/')}/{name}/{started_at.astimezone(UTC):%Y%m%dT%H%M%SZ}-{run_id}"


def _variables_from(secret: Path) -> dict[str, str]:
    """The environment variables in a mounted Secret, which has a file for each key."""
    files = [file for file in secret.glob("[!.]*") if file.is_file()]
    if not files:
        raise UploadFailed(f"Secret {secret.name} does not exist or is empty")
    variables = {}
    for file in files:
        variables[file.name] = str(file) if file.name in _FILE_VARIABLES else file.read_text(errors="replace").strip()
    return variables


def _without_credentials(message: str, env: dict[str, str]) -> str:
    for name, value in env.items():
        if is_secret_name(name) and not os.path.exists(value):  # Some such variables only name a file.
            message = hide(value, message)
    return masked_prose(message)


def upload(files: list[Path], folder: str, secret: str | None = None) -> None:
    """Copies the files into the folder. `secret` is the path at which the store's Secret is mounted.

    The copy runs in a subprocess, because fsspec's event loop cannot run under gevent, and a store may hang.
    """
    env = dict(os.environ)
    if secret:
        env |= _variables_from(Path(secret))
    command = [sys.executable, "-P", "-m", __name__, folder, *map(str, files)]
    try:
        process = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", timeout=UPLOAD_S)
    except subprocess.TimeoutExpired:
        raise UploadFailed(f"the upload took more than {UPLOAD_S}s") from None
    except (OSError, ValueError) as error:
        raise UploadFailed(f"the upload could not start ({error})") from None
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise UploadFailed(_without_credentials(last_line, env) or f"the upload ended with code {process.returncode}")


def _copy(folder: str, files: list[str]) -> None:
    import fsspec

    protocol = fsspec.utils.get_protocol(folder)
    options = {"auto_mkdir": True} if protocol == "file" else {}
    try:
        store = fsspec.filesystem(protocol, **options)
        for file in files:
            store.put_file(file, f"{folder}/{Path(file).name}")
    except ImportError:
        sys.exit(f"{protocol}:// URLs need more packages: pip install s3fs gcsfs")
    except Exception as error:  # Each store's client has errors of its own.
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))


if __name__ == "__main__":
    _copy(sys.argv[1], sys.argv[2:])
