"""Memory that a sidecar can use as a file."""

import ctypes
import os
import sys
import tempfile

_MFD_CLOEXEC = 1


def memory_file() -> int:
    """The descriptor of an empty file with no name, which is freed with its last holder.

    On Linux it is a memfd, which the size of /dev/shm does not limit.
    """
    if sys.platform == "linux":
        # Some builds of Python, such as conda's, lack os.memfd_create.
        descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"restitch", _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
