"""The real server on a card: parity, start-up time, and speed beside stock vLLM."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers

from tests.benchmarks.contenders import Steerline, Stock
from tests.gpu_check.blocks import QWEN_32B, TOY
from tests.support.checkpoints import SMOL
from tests.support.stacks import built, python_path

FLAGS = ["--load-format", "lively"]
START_UP = 1.3  # times stock's, at most
VOCABULARY = 152_064
WORKLOADS = ["mixed", "scoring", "generation", "long", "study", "extract-one"]


def parity(layers, toy):
    """On a card the compiled stacks replay CUDA graphs, which one of the tests confirms."""
    tests = ["tests/server/parity", "tests/server/test_bfloat16.py"]
    chosen = ["-m", "", "-k", "(0.36 and compiled) or bfloat16"]
    return subprocess.run([sys.executable, "-m", "pytest", "-q", *tests, *chosen]).returncode


def start_up(layers, toy):
    """The whole model with every layer steerable, from empty compile caches."""
    _register_loader()
    model, seconds = _checkpoint(layers if toy else 64, toy), {}
    for contender in (Stock, Steerline):
        with tempfile.TemporaryDirectory() as folder:
            for cache in ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
                os.environ[cache] = f"{folder}/{cache}"
            start = time.perf_counter()
            with contender.start(model, Path(folder), FLAGS):
                seconds[contender] = time.perf_counter() - start
    ratio = seconds[Steerline] / seconds[Stock]
    print(f"start-up: {seconds[Steerline]:.0f} s, {ratio:.2f}× stock's (target {START_UP})")
    return int(ratio > START_UP)


def speed(layers, toy):
    """Two servers share the card, so the model is cut to `layers` blocks."""
    _register_loader()
    flags = " ".join([*FLAGS, *([] if toy else ["--gpu-memory-utilization", "0.45"])])
    options = ["--model", _checkpoint(layers, toy), "--peers", "stock", "--flags", flags]
    workloads = WORKLOADS[:2] if toy else WORKLOADS
    return subprocess.run(
        [sys.executable, "-m", "tests.benchmarks", *workloads, *options]
    ).returncode


def _checkpoint(layers, toy):
    """No weights. SmolLM2's tokenizer is padded out, so that every sampled token has some text."""

    def write(folder):
        shape = TOY | {"num_attention_heads": 4, "num_key_value_heads": 2} if toy else QWEN_32B
        transformers.Qwen2Config(
            **{"num_key_value_heads": 8} | shape,
            num_hidden_layers=layers,
            vocab_size=VOCABULARY,
            architectures=["Qwen2ForCausalLM"],
            dtype="bfloat16",
        ).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
        tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
        words = tokenizer["model"]["vocab"]
        words |= {f"pad{number}x": number for number in range(len(words), VOCABULARY)}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    return str(built(f"checkpoints/{'toy' if toy else 'qwen-32b'}-{layers}", write))


def _register_loader():
    """vLLM finds a plugin by its entry point, in every process that it starts."""

    def declare(folder):
        (info := folder / "random_weights-0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: random-weights\nVersion: 0\n")
        entry = "random_weights = tests.gpu_check.random_weights:register"
        (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{entry}\n")

    os.environ |= python_path(built("random-weights", declare), Path(__file__).parents[2])
