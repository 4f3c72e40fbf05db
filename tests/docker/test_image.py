"""The image's install step and Compose's commands, in a new environment in place of a container."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import httpx
import pytest

from steerline.launch import local_server
from tests.support.checkpoints import tiny_checkpoint
from tests.support.servers import ENV
from tests.support.stacks import on_gpu

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
PYTHON = os.environ.get("IMAGE_PYTHON", sys.executable)  # the image itself has 3.14


def build_context(target):
    """What .dockerignore lets through."""
    for name in re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.M):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, target / name)
    return target


@pytest.fixture
def image(compose):
    """The folder of programs of a Python that had only vLLM until the install step ran."""
    uv = shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if not uv or on_gpu():
        pytest.skip("needs uv and the CPU stack")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    with tempfile.TemporaryDirectory() as scratch:
        programs = Path(scratch, "venv/bin")
        env = os.environ | {"PATH": f"{programs}:{os.defpath}", "VIRTUAL_ENV": str(programs.parent)}

        def run(*command):
            return subprocess.check_output(command, env=env, cwd=ROOT, text=True)

        run(uv, "venv", "--python", PYTHON, programs.parent)
        (programs / "uv").symlink_to(uv)
        pins = ["--constraint=constraints/cpu.txt", "--override=constraints/cpu-overrides.txt"]
        run(uv, "pip", "install", *pins, *project["optional-dependencies"]["cpu"])
        before = set(run(uv, "pip", "list", "--format=freeze").split())
        context = build_context(Path(scratch, "src"))
        [step] = re.findall(
            r"^RUN --mount\S+ (.+)$", (ROOT / "docker/Dockerfile").read_text(), re.M
        )
        run(*step.replace("/src", str(context)).split())
        shutil.rmtree(context)
        assert before < set(run(uv, "pip", "list", "--format=freeze").split())
        yield programs


def test_the_installed_image_serves_and_runs_each_profile(image, compose, folder, tmp_path):
    services = compose(
        f"MODEL={tiny_checkpoint('qwen2')}",
        "MAX_MODEL_LEN=2048",
        "GPU_MEMORY_UTILIZATION=0.1",
        "EXTRA_FLAGS=--enforce-eager --dtype float32",
    )
    [entry] = re.findall(r"^ENTRYPOINT (.+)$", (ROOT / "docker/Dockerfile").read_text(), re.M)

    def alone(service, **replaced):
        """A command prefix that leaves a process only the container's environment."""
        given = {name: value for name, value in service["environment"].items() if value is not None}
        env = given | {"PATH": f"{image}:{os.defpath}", "HOME": tmp_path} | replaced
        return ["env", "-i", *(f"{name}={value}" for name, value in env.items())]

    spec = services["server"]
    prefix = alone(spec, STEERLINE_PRESETS=folder / "presets.yaml", **ENV)
    command = [*prefix, *json.loads(entry)]
    with local_server(spec["command"], tmp_path / "server.log", command=command) as server:
        _, *check = spec["healthcheck"]["test"]
        check = [word.replace("http://127.0.0.1:8000", server.url) for word in check]
        assert subprocess.run(check).returncode == 0
        assert httpx.get(server.url).is_success  # the playground was packaged
        assert httpx.get(f"{server.url}/v1/info").status_code == 401

        smaller = {
            "extract": [],
            "eval": ["--limit=2", "--alphas=0.2", "--max-tokens=4", "--controls=1"],
            "load": ["--input-len=8", "--output-len=2", "--num-prompts=32"],
        }
        for name, flags in smaller.items():
            tool = services[name]
            command = [*tool["entrypoint"], *(tool.get("command") or ()), *flags]
            prefix = alone(tool, STEERLINE_URL=server.url)
            subprocess.run([*prefix, *command], cwd=tmp_path, check=True)
    assert server.process.returncode == 0
    assert subprocess.run(check).returncode != 0
    assert (tmp_path / ".steerline/vectors/tiny-qwen2/positive.safetensors").exists()
    assert [*tmp_path.glob("runs/*/report.html")] and [*tmp_path.glob("load-results/*.html")]
