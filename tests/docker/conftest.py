import json
import os
import shutil
import subprocess

import pytest


@pytest.fixture
def folder(tmp_path, pytestconfig):
    """A copy of docker/ after ./init.sh, so that no test reads or writes a real .env."""
    copy, private = tmp_path / "docker", shutil.ignore_patterns(".env", "work")
    shutil.copytree(pytestconfig.rootpath / "docker", copy, ignore=private)
    subprocess.run([copy / "init.sh"], check=True)
    return copy


@pytest.fixture
def program():
    return lambda name: shutil.which(name) or pytest.skip(f"needs {name} on the PATH")


@pytest.fixture
def compose(folder, program):
    """The services as Compose resolves them once some lines are added to .env. Needs no engine."""
    command = [program("docker-compose"), "--profile", "*", "config", "--format", "json"]

    def resolve(*lines):
        with (folder / ".env").open("a") as env:
            print(*lines, sep="\n", file=env)
        clean = {"PATH": os.environ["PATH"], "HOME": str(folder)}
        result = subprocess.run(command, cwd=folder, env=clean, capture_output=True, text=True)
        if result.returncode or result.stderr:
            raise ValueError(result.stderr)
        return json.loads(result.stdout)["services"]

    return resolve
