"""A coordinator's driver that also archives the per-request records, which exist nowhere else."""

import os
import tempfile
from pathlib import Path

from latbench.analysis.group_run import GroupRun
from latbench.archive import FOLDER_VARIABLE, SECRET_VARIABLE, UploadFailed, upload
from latbench.driver import Measurements
from latbench.kube.driver import ConfigMapDriver
from latbench.reasons import ProblemKind
from latbench.report.records import append_records
from latbench.result.stage import Problem


def _with_failure_note(measurements: Measurements, why: str) -> Measurements:
    target = measurements.target
    note = Problem.of(ProblemKind.RECORDS_NOT_ARCHIVED, f"the records of {target.name} were not archived: {why}")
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
        has_records = self._file or measurements.target.stages
        if FOLDER_VARIABLE not in os.environ or not has_records:
            super().save(measurements)
            return
        # Stored first with a note of failure, which stands if this pod ends before the upload does.
        self.store(_with_failure_note(measurements, "the coordinator ended before it had uploaded them"))
        if not measurements.finished:
            return
        try:
            if self._file and not self._failure:
                upload([self._file], os.environ[FOLDER_VARIABLE], os.environ.get(SECRET_VARIABLE))
        except UploadFailed as error:
            self._failure = str(error)
        super().save(_with_failure_note(measurements, self._failure) if self._failure else measurements)
