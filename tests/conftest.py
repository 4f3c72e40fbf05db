import pytest

from tests.support.checkpoints import SMOL, tiny_checkpoint
from tests.support.servers import serve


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
