from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def fixtures():
    """The checkpoints that the real frameworks wrote."""
    return Path(__file__).parents[2] / "test" / "fixtures"
