"""The hidden command of the pod that archives a result."""

import os
import sys
import tempfile
from pathlib import Path


def archiver(parts: list[Path]) -> None:
    """Archive the result whose ConfigMaps are mounted as these files, and its report."""
    import gzip

    from latbench.archive import FOLDER_VARIABLE, SECRET_VARIABLE, UploadFailed, upload
    from latbench.cli.output import write_files
    from latbench.result.run import Result

    result = Result.model_validate_json(gzip.decompress(b"".join(map(Path.read_bytes, parts))))
    with tempfile.TemporaryDirectory() as folder:
        try:
            files = write_files(result, Path(folder), "json", "html")
            upload(files, os.environ[FOLDER_VARIABLE], os.environ.get(SECRET_VARIABLE))
        except UploadFailed as error:
            sys.exit(str(error))
