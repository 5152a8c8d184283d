import pytest
from harness import program


@pytest.fixture
def needs():
    """Skips a test, visibly, if a program is missing."""
    return lambda name: program(name) or pytest.skip(f"{name} is not installed; run scripts/install-tools.sh")
