"""Copies a run's files to a folder or an object store."""

import os
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

from latbench.redaction import hide, masked_prose
from latbench.secret_names import is_secret_name

UPLOAD_S = 300
# A pod that archives is told in these where to write, and where the store's Secret is mounted.
FOLDER_VARIABLE = "LATBENCH_ARCHIVE"
SECRET_VARIABLE = "LATBENCH_ARCHIVE_SECRET"
_FILE_VARIABLES = ("GOOGLE_APPLICATION_CREDENTIALS", "AWS_CA_BUNDLE")


class UploadFailed(Exception):
    """Why, in words for a user, and free of credentials."""


def run_folder(root: str, name: str, started_at: datetime, run_id: str) -> str:
    """Sorts by time, and no two runs share one."""
    return f"{root.rstrip('/')}/{name}/{started_at.astimezone(UTC):%Y%m%dT%H%M%SZ}-{run_id}"


def _variables(secret: Path) -> dict[str, str]:
    keys = [key for key in secret.glob("[!.]*") if key.is_file()]
    if not keys:
        raise UploadFailed(f"Secret {secret.name} does not exist or is empty")
    return {
        key.name: str(key) if key.name in _FILE_VARIABLES else key.read_text(errors="replace").strip() for key in keys
    }


def upload(files: list[Path], folder: str, secret: str | None = None) -> None:
    """In a process of its own: fsspec's event loop cannot run under gevent, and a stalled store must not stall us."""
    env = os.environ | (_variables(Path(secret)) if secret else {})
    command = [sys.executable, "-P", "-m", __name__, folder, *map(str, files)]
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", timeout=UPLOAD_S)
    except subprocess.TimeoutExpired:
        raise UploadFailed(f"the upload took more than {UPLOAD_S}s") from None
    except (OSError, ValueError) as error:
        raise UploadFailed(f"the upload could not start ({error})") from None
    if done.returncode:
        why = done.stderr.strip().rpartition("\n")[2] or f"the upload ended with code {done.returncode}"
        for name, value in env.items():
            if is_secret_name(name) and not os.path.exists(value):  # Some such variables only name a file.
                why = hide(value, why)
        raise UploadFailed(masked_prose(why))


def _copy(folder: str, files: list[str]) -> None:
    import fsspec

    protocol = fsspec.utils.get_protocol(folder)
    try:
        store = fsspec.filesystem(protocol, **({"auto_mkdir": True} if protocol == "file" else {}))
        for file in files:
            store.put_file(file, f"{folder}/{Path(file).name}")
    except ImportError:
        sys.exit(f"{protocol}:// URLs need more packages: pip install s3fs gcsfs")
    except Exception as error:  # Each store's client has errors of its own.
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))


if __name__ == "__main__":
    _copy(sys.argv[1], sys.argv[2:])
