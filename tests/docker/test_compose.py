"""The files in docker/, as Compose resolves them and as our commands and vLLM read them."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from steerline_directions.models import default_layer
from tests.support.stacks import PRODUCTION, production_env

ROOT = Path(__file__).parents[2]
MODELS = sorted((ROOT / "docker/models").glob("*.env"))
SECRETS = ["STEERLINE_API_KEY", "STEERLINE_ADMIN_KEY", "GRAFANA_PASSWORD"]


def settings_in(path):
    return dict(re.findall(r"^(\w+)=(.*)$", path.read_text(), re.M))


def test_images_are_pinned_to_the_releases_that_the_package_names():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["gpu"] == [f"vllm=={PRODUCTION}"]
    assert f"\nFROM vllm/vllm-openai:v{PRODUCTION}\n" in (ROOT / "docker/Dockerfile").read_text()
    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
    assert services["server"]["image"] == f"steerline:{project['version']}"
    assert all(re.search(r":v?\d+\.\d+\.\d+$", service["image"]) for service in services.values())


def test_init_makes_private_random_keys_and_never_overwrites_them(folder):
    env = folder / ".env"
    before = settings_in(env)
    assert env.stat().st_mode & 0o777 == 0o600
    assert subprocess.run([folder / "init.sh"]).returncode == 1
    assert settings_in(env) == before
    env.unlink()
    subprocess.run([folder / "init.sh"], check=True)
    keys = {made[name] for made in (before, settings_in(env)) for name in SECRETS}
    assert len(keys) == 2 * len(SECRETS)
    assert all(re.fullmatch("[0-9a-f]{48}", key) for key in keys)


def test_a_model_file_leaves_nothing_of_the_one_before_it():
    assert len({frozenset(settings_in(path)) for path in MODELS}) == 1


def test_the_manual_names_every_setting_and_model_file():
    names = re.findall(r"\$\{(\w+)", (ROOT / "docker/compose.yaml").read_text())
    manual = (ROOT / "docs/deployment.md").read_text()
    assert not [name for name in (*names, *(p.name for p in MODELS)) if f"`{name}`" not in manual]


@pytest.mark.slow
def test_the_default_is_qwen_at_layer_40_on_loopback(compose):
    services = compose()
    assert [name for name, service in services.items() if "profiles" not in service] == ["server"]
    assert services["server"]["command"][:2] == ["serve", "Qwen/Qwen2.5-32B-Instruct"]
    assert not services["server"]["environment"]["STEERLINE_LAYER"]
    assert default_layer("qwen2", 64) == 40
    assert {p["host_ip"] for s in services.values() for p in s.get("ports", ())} == {"127.0.0.1"}
    assert compose((ROOT / "docker/models/qwen2.5-32b.env").read_text()) == services


@pytest.mark.slow
def test_the_cards_memory_is_capped_only_when_asked(compose):
    for path in MODELS:
        assert "utilization" not in " ".join(compose(path.read_text())["server"]["command"])
    command = compose("GPU_MEMORY_UTILIZATION=0.8")["server"]["command"]
    assert "--gpu-memory-utilization=0.8" in command


@pytest.mark.slow
@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(compose, folder, secret):
    env = folder / ".env"
    env.write_text(re.sub(f"{secret}=.*", "", env.read_text()))
    with pytest.raises(ValueError, match=r"run \./init\.sh"):
        compose()


# `steerline serve` up to the point where it would read the model's configuration.
PARSE = """
import json, sys
from steerline_server import serve
from steerline_server.engine.vllm import start

def report(args, *_):
    print("GPUS", args.tensor_parallel_size * args.pipeline_parallel_size * args.data_parallel_size)
    sys.exit()

start._resolve = report
for command in json.loads(sys.argv[1]):
    try:
        serve.app(command[1:])
    except SystemExit as stop:
        assert not stop.code, command
"""


@pytest.mark.slow
def test_the_pinned_vllm_takes_each_model_files_flags_and_uses_its_gpus(compose):
    servers = [compose(path.read_text())["server"] for path in MODELS]
    command = [sys.executable, "-c", PARSE, json.dumps([server["command"] for server in servers])]
    env = os.environ | production_env() | {"STEERLINE_API_KEY": "any", "VLLM_HOST_IP": "127.0.0.1"}
    printed = subprocess.check_output(command, env=env, text=True)
    cards = [len(server["environment"]["CUDA_VISIBLE_DEVICES"].split(",")) for server in servers]
    assert [int(n) for n in re.findall(r"^GPUS (\d+)$", printed, re.M)] == cards
