"""Run `steerline load` in this process."""

import json
import shlex

import typer
from typer.testing import CliRunner

from steerline_eval.load.cli import load


def run_load(url, folder, arguments):
    """The saved JSON and what was printed. The command's `SteerlineError` is raised here."""
    app = typer.Typer()
    app.command()(load)
    places = ["--url", url, "--result-dir", str(folder), "--result-filename", "run"]
    result = CliRunner().invoke(app, [*places, *shlex.split(arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads((folder / "run.json").read_text()), result.output
