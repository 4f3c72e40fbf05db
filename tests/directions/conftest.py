import sys

import pytest

from steerline.cli.main import main


@pytest.fixture
def steerline(monkeypatch, capsys, tmp_path):
    """Run the command in a scratch folder and return what it printed; a failure is SystemExit."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("STEERLINE_URL", raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["steerline", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        if stopped.value.code:
            raise stopped.value
        return "".join(capsys.readouterr())

    return run
