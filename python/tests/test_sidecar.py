import math
import os
import pickle
import signal

import pytest

from restitch_checkpoint import RestitchError
from restitch_checkpoint._frames import encode_frame, read_frame, write_frame
from restitch_checkpoint._sidecar import Sidecar


def verify(path):
    return {"args": [path], "options": {}}


def test_a_frame_carries_what_json_lacks():
    message = {"bytes": [b"ab", b""], "large": 2**70, "infinite": -math.inf, "text": "é\n"}
    source, sink = os.pipe()
    write_frame(sink, encode_frame(message))
    os.close(sink)
    assert read_frame(source) == message
    with pytest.raises(EOFError):
        read_frame(source)
    os.close(source)


def test_an_error_keeps_its_fields_and_survives_pickling(tmp_path):
    with Sidecar() as sidecar, pytest.raises(RestitchError) as caught:
        sidecar.call("verify", verify(tmp_path / "missing"))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.file) == ("not-found", str(tmp_path / "missing"))
    assert str(error).startswith(f"{error.file}: {error.reason}")


def test_a_dead_sidecar_fails_the_running_call_and_the_next(tmp_path):
    with Sidecar() as sidecar:
        os.kill(sidecar.pid, signal.SIGSTOP)
        future = sidecar.submit("verify", verify(tmp_path))
        os.kill(sidecar.pid, signal.SIGKILL)
        assert "killed by signal 9" in str(future.exception(60))
        with pytest.raises(RestitchError, match="killed by signal 9"):
            sidecar.call("verify", verify(tmp_path))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_use_the_sidecar_or_keep_it_alive(tmp_path):
    sidecar = Sidecar()
    wait, release = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.read(wait, 1)
            sidecar.call("verify", verify(tmp_path))
        except RestitchError as error:
            sidecar.close()
            os._exit(0 if "forked" in error.reason else 1)
        finally:
            os._exit(2)
    sidecar.close()
    with pytest.raises(ProcessLookupError):
        os.kill(sidecar.pid, 0)
    os.write(release, b"x")
    assert os.waitpid(child, 0)[1] == 0
