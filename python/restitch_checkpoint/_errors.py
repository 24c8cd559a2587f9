import json
from typing import Literal

ErrorCode = Literal["not-found", "damaged", "unsupported", "invalid", "exists", "io", "timeout", "internal"]


class RestitchError(Exception):
    """The exception that restitch raises. Its message names the file, the tensor, the cause and what to try."""

    code: ErrorCode
    """The kind of failure. `internal` is a bug in restitch."""
    reason: str
    """The cause alone, without file, tensor or hint."""
    file: str | None
    """The file or folder at fault."""
    tensor: str | None
    """The tensor or object at fault."""
    hint: str | None
    """What the user could try."""

    def __init__(
        self, code: ErrorCode, reason: str, file: str | None = None, tensor: str | None = None, hint: str | None = None
    ) -> None:
        # Pickle makes an exception again from these, as when it crosses to another rank.
        super().__init__(code, reason, file, tensor, hint)
        self.code, self.reason, self.file, self.tensor, self.hint = code, reason, file, tensor, hint

    def __str__(self) -> str:
        tensor = None if self.tensor is None else json.dumps(self.tensor, ensure_ascii=False)
        return ": ".join(filter(None, [self.file, tensor, self.reason])) + (f". {self.hint}" if self.hint else "")
