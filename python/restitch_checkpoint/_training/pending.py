"""A save that goes on in the sidecar."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .._errors import RestitchError
from .._sidecar import Sidecar


class PendingSave(Future[None]):
    """A future that notes whether anyone has asked for its outcome. If nobody has, the next call raises its failure."""

    def __init__(self, sidecar: Sidecar) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.is_watched = False
        try:
            sidecar.submit("checkpointer", {"method": "committed"}).add_done_callback(self._follow)
        except RestitchError as error:
            # The sidecar has just died. The other ranks' calls have returned, so this rank's must too.
            self.set_exception(error)

    def _follow(self, work: Future[Any]) -> None:
        if error := work.exception():
            self.set_exception(error)
        else:
            self.set_result(None)

    def failure(self) -> BaseException | None:
        """Waits, and does not count as asking."""
        return super().exception()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_watched = True
        return error

    def add_done_callback(self, fn: Callable[[Future[None]], object]) -> None:
        self.is_watched = True
        super().add_done_callback(fn)
