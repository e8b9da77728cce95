"""A coordinator's site that also archives the per-request records, which exist nowhere else."""

import os
import tempfile
from pathlib import Path

from latbench.analysis.group_run import GroupRun
from latbench.archive import FOLDER_VARIABLE, SECRET_VARIABLE, UploadFailed, upload
from latbench.driver import Measurements
from latbench.kube.driver import ConfigMapDriver
from latbench.report.records import append_records
from latbench.result.stage import Problem

NOT_ARCHIVED = "RecordsNotArchived"


def _noting(measurements: Measurements, why: str) -> Measurements:
    target = measurements.target
    note = Problem(kind=NOT_ARCHIVED, effect="Note", message=f"the records of {target.name} were not archived: {why}")
    return measurements.model_copy(update={"target": target.model_copy(update={"problems": [*target.problems, note]})})


class RecordArchivingDriver(ConfigMapDriver):
    _file: Path | None = None
    _failure: str | None = None

    def keep_records(self, target: str, group_run: GroupRun) -> None:
        self._file = self._file or Path(tempfile.gettempdir(), f"records-{target}.csv")
        try:
            append_records(self._file, target, group_run)
        except OSError as error:
            self._failure = f"the pod could not hold them ({error.strerror})"

    def save(self, measurements: Measurements) -> None:
        if FOLDER_VARIABLE not in os.environ or not (self._file or measurements.target.stages):
            return super().save(measurements)
        # Saved first, and with the bad news, so that both stand if this pod goes before the upload is through.
        self.store(_noting(measurements, "the coordinator ended before it had uploaded them"))
        if not measurements.finished:
            return None
        try:
            if self._file and not self._failure:
                upload([self._file], os.environ[FOLDER_VARIABLE], os.environ.get(SECRET_VARIABLE))
        except UploadFailed as error:
            self._failure = str(error)
        return super().save(_noting(measurements, self._failure) if self._failure else measurements)
