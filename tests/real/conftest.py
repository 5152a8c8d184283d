import os

import pytest
from harness import has_only_loopback, program
from support import Store


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run all tests, and not only the quick ones")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if not item.get_closest_marker("quick")])
        items[:] = [item for item in items if item.get_closest_marker("quick")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("isolated") and not has_only_loopback():
        pytest.skip("run it inside scripts/isolated.sh")


@pytest.fixture(scope="session")
def needs():
    """Skips a test, visibly, if a program is missing."""
    return lambda name: program(name) or pytest.skip(f"{name} is not installed; run scripts/install-tools.sh --slow")


@pytest.fixture
def store(needs, tmp_path_factory, monkeypatch):
    """A new object store with the bucket `tailgate`. It is the only one that the test's commands can reach."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    minio = Store(needs("minio"), tmp_path_factory.mktemp("minio"))
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)
    with minio.running:
        minio.start()
        minio.files.create_dir("tailgate")
        yield minio
        minio.kill()
