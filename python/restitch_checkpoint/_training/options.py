"""Options, as the sidecar takes them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

Location = str | os.PathLike[str]
"""A path, or an address such as `s3://` or `hf://`."""
Naming = Literal["hf", "transformers", "megatron", "torchtitan"]
Rules = Location | Sequence[Mapping[str, Any]]


def given(**options: object) -> dict[str, object]:
    return {name: value for name, value in options.items() if value is not None}


def located(value: object) -> object:
    """A path in full, since the job may change its folder while the sidecar runs."""
    if not isinstance(value, str | os.PathLike):
        return value
    return value if "://" in os.fspath(value) else os.path.join(os.getcwd(), value)
