"""The Node process that does the work. src/sidecar/serve.ts is the other end."""

import contextlib
import itertools
import os
import subprocess
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from ._engine import command_line
from ._errors import RestitchError
from ._frames import Message, encode_frame, read_frame, write_frame

Handler = Callable[[Any], object]

_LAST_MESSAGES = ("result", "error")


class Sidecar:
    """A running engine, which any thread may call. It inherits `descriptors` under the same numbers."""

    def __init__(self, descriptors: Sequence[int] = (), node_flags: Sequence[str] = ()) -> None:
        node, bundle = command_line("sidecar")
        try:
            # In a session of its own, it is spared what a terminal or torchrun sends to the process group.
            self._process = subprocess.Popen(
                [node, *node_flags, bundle],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                pass_fds=descriptors,
                start_new_session=True,
            )
        except OSError as error:
            raise RestitchError("io", f"Node could not be started: {error.strerror}", node) from error
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self._ids = itertools.count()
        self._listeners: dict[int, Callable[[Message], None]] = {}
        self._ended: str | None = None
        self._listening, self._writing = threading.Lock(), threading.RLock()
        self._reader = threading.Thread(target=self._read, name="restitch-sidecar", daemon=True)
        _SIDECARS.add(self)
        self._reader.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def call(
        self,
        command: str,
        args: object = None,
        *,
        on_progress: Handler | None = None,
        handlers: Mapping[str, Handler] | None = None,
    ) -> Any:
        """Runs a command. `on_progress`, and the `handlers` of what the command asks, run on this thread.

        An exception here, such as Ctrl-C, cancels the command and waits for it to clean up. A second kills the sidecar.
        """
        inbox: SimpleQueue[Message] = SimpleQueue()
        finished = threading.Event()

        def listen(message: Message) -> None:
            inbox.put(message)
            if message["kind"] in _LAST_MESSAGES:
                finished.set()

        call_id = self._start(command, args, listen, progress=on_progress is not None)
        try:
            while (message := inbox.get())["kind"] not in _LAST_MESSAGES:
                if message["kind"] == "ask":
                    value = (handlers or {})[message["request"]](message.get("value"))
                    self._send({"kind": "answer", "id": call_id, "question": message["question"], "value": value})
                elif on_progress:
                    on_progress(message["value"])
        except BaseException:
            try:
                self._send({"kind": "cancel", "id": call_id})
                finished.wait()
            except BaseException:
                self._process.kill()
            raise
        if message["kind"] == "error":
            raise RestitchError(**message["value"])
        return message.get("value")

    def submit(self, command: str, args: object = None) -> Future[Any]:
        """Starts a command that asks nothing. The future's callbacks must not wait for this sidecar."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def listen(message: Message) -> None:
            if message["kind"] == "error":
                future.set_exception(RestitchError(**message["value"]))
            else:
                future.set_result(message.get("value"))

        self._start(command, args, listen, progress=False)
        return future

    def close(self) -> None:
        """Aborts the commands that can be aborted, and waits for the process to finish the others and end."""
        self._ended = self._ended or "the sidecar has been closed"
        with self._writing:
            self._input.close()
        if threading.current_thread() is not self._reader:
            self._reader.join()

    def __enter__(self) -> "Sidecar":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, command: str, args: object, listen: Callable[[Message], None], *, progress: bool) -> int:
        call_id = next(self._ids)
        frame = encode_frame({"kind": "call", "id": call_id, "command": command, "args": args, "progress": progress})
        with self._listening:
            if self._ended:
                raise RestitchError("io", self._ended)
            self._listeners[call_id] = listen
        self._write(frame)
        return call_id

    def _send(self, message: Message) -> None:
        self._write(encode_frame(message))

    def _write(self, frame: list[bytes | bytearray]) -> None:
        # The reader tells every call of a sidecar that has ended.
        with self._writing, contextlib.suppress(BrokenPipeError):
            try:
                if not self._input.closed:
                    write_frame(self._input.fileno(), frame)
            except BaseException:
                self._input.close()  # Nothing can follow a part of a frame.
                raise

    def _read(self) -> None:
        try:
            while True:
                message = read_frame(self._output.fileno())
                find = self._listeners.pop if message["kind"] in _LAST_MESSAGES else self._listeners.get
                if listen := find(message["id"], None):
                    listen(message)
                del message, listen  # A result may be large, and the next may be long in coming.
        except EOFError:
            pass
        except BaseException:
            self._process.kill()
            raise
        finally:
            self._output.close()
            status = self._process.wait()
            how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
            with self._listening:
                self._ended = self._ended or f"the sidecar (process {self.pid}) {how}"
            for listen in self._listeners.values():
                listen({"kind": "error", "value": {"code": "io", "reason": self._ended}})

    def _disown(self) -> None:
        """In a forked child, such as a data loader's, whose copy of the pipe would hide the parent's death."""
        self._ended = "the sidecar belongs to the process that this one was forked from"
        self._listening, self._writing = threading.Lock(), threading.RLock()
        self._input.close()
        self._output.close()
        self._process.returncode = 0


_SIDECARS: weakref.WeakSet[Sidecar] = weakref.WeakSet()


def _disown_all() -> None:
    for sidecar in _SIDECARS:
        sidecar._disown()


os.register_at_fork(after_in_child=_disown_all)
