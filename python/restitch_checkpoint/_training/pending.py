"""A save that goes on in the sidecar."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class PendingSave(Future[None]):
    """A future that notes whether anyone has asked for its outcome. If nobody has, the next call raises its failure."""

    def __init__(self, work: Future[Any]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.is_watched = False
        work.add_done_callback(self._follow)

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
