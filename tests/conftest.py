from pathlib import Path

import pytest

from tests.support.browser import launch
from tests.support.checkpoints import SMOL, tiny_checkpoint
from tests.support.servers import serve

TESTS = Path(__file__).parent
START_SERVERS = [TESTS / "server", TESTS / "docker", TESTS / "test_demo.py"]


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    """Elsewhere, a test that starts a server of its own is marked `server` where it stands."""
    for item in items:
        own = any(item.path.is_relative_to(path) for path in START_SERVERS)
        if own or {"tiny", "smol"} & set(item.fixturenames):
            item.add_marker("server")
        if "browser" in item.fixturenames:
            item.add_marker("browser")


@pytest.fixture
def browser():
    """For one test, since no other event loop can run while Playwright's does."""
    with launch() as chromium:
        yield chromium


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    tools = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    # So small a model pads JSON with blanks for ever.
    compact = '{"backend": "xgrammar", "disable_any_whitespace": true}'
    tools += ["--structured-outputs-config", compact]
    with serve(SMOL, tmp_path_factory.mktemp("smol"), *tools) as server:
        yield server


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    with serve(tiny_checkpoint("qwen2"), tmp_path_factory.mktemp("tiny")) as server:
        yield server
