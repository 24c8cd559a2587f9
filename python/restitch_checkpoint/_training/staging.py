"""The buffer through which tensor bytes reach the sidecar, and come back."""

import ctypes
import mmap
import os
from collections.abc import Sequence

import torch

from .._memory import memory_file
from .manifest import Manifest

_GROWTH = 2**23
_PARALLEL_COPY = 2**20
_PORTABLE = 1
"""cudaHostRegisterPortable: pinned for every device."""


class StagingBuffer:
    """It only grows, because fresh pages cost several times a copy. It is pinned once a GPU's tensor passes."""

    def __init__(self) -> None:
        self.descriptor = memory_file()
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self._is_pinned: bool | None = None
        self._owner = os.getpid()
        self._last_copy: tuple[torch.Tensor, torch.Tensor] | None = None

    def stage(self, manifest: Manifest, ranges: Sequence[Sequence[int]]) -> None:
        """Copies `ranges` of the trainer's tensors to the start of the buffer."""
        base, devices = self._reserve(ranges), set()
        for tensor, start, count, at in manifest.spans(ranges):
            if _suits_memmove(tensor, count):
                ctypes.memmove(base + at, tensor.data_ptr() + start, count)
                continue
            devices.add(self._pinned_for(tensor))
            part = as_bytes(self._row_major(tensor))[start : start + count]
            self._bytes[at : at + count].copy_(part, non_blocking=tensor.is_cuda)
        _synchronize(devices)

    def take(self, manifest: Manifest, ranges: Sequence[Sequence[int]]) -> None:
        """Fills `ranges` of the trainer's tensors from the start of the buffer."""
        base, devices = self._reserve(ranges), set()
        for tensor, start, count, at in manifest.spans(ranges):
            if _suits_memmove(tensor, count):
                ctypes.memmove(tensor.data_ptr() + start, base + at, count)
                continue
            devices.add(self._pinned_for(tensor))
            dense = self._row_major(tensor)
            as_bytes(dense)[start : start + count].copy_(self._bytes[at : at + count], non_blocking=tensor.is_cuda)
            if dense is not tensor:
                tensor.copy_(dense)
        _synchronize(devices)

    def end_call(self) -> None:
        self._last_copy = None

    def close(self) -> None:
        self._unmap()
        os.close(self.descriptor)

    def _row_major(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor, or a copy that is kept while the sidecar works through it."""
        if _is_row_major(tensor):
            return tensor
        if not self._last_copy or self._last_copy[0] is not tensor:
            self._last_copy = tensor, tensor.resolve_conj().resolve_neg().contiguous()
        return self._last_copy[1]

    def _reserve(self, ranges: Sequence[Sequence[int]]) -> int:
        size = -(-sum(length for _, length in ranges) // _GROWTH) * _GROWTH
        if size > len(self._bytes):
            self._unmap()
            if size > os.fstat(self.descriptor).st_size:
                os.ftruncate(self.descriptor, size)
            mapped = mmap.mmap(self.descriptor, size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
            self._bytes = torch.frombuffer(mapped, dtype=torch.uint8)
        return self._bytes.data_ptr()

    def _pinned_for(self, tensor: torch.Tensor) -> torch.device:
        if tensor.is_cuda and self._is_pinned is None:
            # Without pinning, copies are slower and still right.
            status = torch.cuda.cudart().cudaHostRegister(self._bytes.data_ptr(), len(self._bytes), _PORTABLE)  # type: ignore[no-untyped-call]
            self._is_pinned = int(status) == 0
        return tensor.device

    def _unmap(self) -> None:
        if self._is_pinned and os.getpid() == self._owner:
            torch.cuda.cudart().cudaHostUnregister(self._bytes.data_ptr())  # type: ignore[no-untyped-call]
        self._bytes, self._is_pinned = torch.empty(0, dtype=torch.uint8), None


def _is_row_major(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _suits_memmove(tensor: torch.Tensor, count: int) -> bool:
    """memmove starts much sooner than torch's copy, which gains only by its threads."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and _is_row_major(tensor)
    return is_plain and (count < _PARALLEL_COPY or torch.get_num_threads() == 1)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _synchronize(devices: set[torch.device]) -> None:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
