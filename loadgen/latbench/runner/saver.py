"""Saves the result in the background, so that the load is still watched while a save waits for the API server."""

import gevent
from gevent.util import wrap_errors

from latbench.driver import Driver, Measurements
from latbench.errors import BadInput, CannotMeasure
from latbench.result.run import TargetResult


class Saver:
    def __init__(self, driver: Driver, result: TargetResult) -> None:
        self._driver, self._result = driver, result
        self._unsaved = False
        self._saving = gevent.spawn(self._save_until_current)

    def save(self) -> None:
        """Returns at once. A failure is raised by the next `wait`."""
        self._unsaved = True
        # wrap_errors makes an expected error the greenlet's value.
        last_save_succeeded = self._saving.successful() and not self._saving.value
        if last_save_succeeded:
            self._saving = gevent.spawn(wrap_errors((BadInput, CannotMeasure), self._save_until_current))

    def wait(self) -> None:
        if error := self._saving.get():
            raise error

    def join(self) -> None:
        """Like `wait`, but never raises."""
        self._saving.join()

    def _save_until_current(self) -> None:
        while self._unsaved:
            self._unsaved = False
            self._driver.save(Measurements(target=self._result))
