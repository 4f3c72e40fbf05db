"""Does `steerline load` agree with `vllm bench serve` within 5% on the same traffic?

    python -m tests.benchmarks.load_agreement [--traffic closed open] [--repeats 5] [--scripted]

Both commands get the same prompts, order, arrival times and steering, and take turns against one
server, on a core that it does not use. Each figure is the median of the repeats. Exits with 1
if any differs by more than 5%. A real server's own latencies can vary by more than that from one
run to the next; a scripted one leaves only the difference between the tools.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from steerline import Client
from steerline.launch import local_server
from steerline_eval.load.metrics import LATENCIES
from steerline_eval.load.prompts import random_text
from tests.support.fake_openai import DONE, fake_openai, token, usage
from tests.support.stacks import stock_vllm_env

TOLERANCE = 0.05
TRAFFIC = {
    "closed": "--max-concurrency 4",
    "open": "--request-rate 2",
    "bursty": "--request-rate 2 --burstiness 0.3",
}
COMMANDS = {
    "vllm": "-m vllm.entrypoints.cli.main bench serve --dataset-name sharegpt "
    "--percentile-metrics ttft,tpot,itl,e2el --disable-tqdm --save-result",
    "steerline": "-m steerline load",
}
SHARED = "--disable-shuffle --ignore-eos --temperature 0 --seed 1 --goodput ttft:60000"
FIGURES = [
    *("completed", "total_input_tokens", "total_output_tokens"),
    *("request_throughput", "output_throughput", "request_goodput"),
    *(f"{label}_{name}_ms" for name in LATENCIES for label in ("mean", "median", "p99")),
]


@contextmanager
def real_server(model, folder):
    flags = ["--enforce-eager", "--max-model-len", "2048", "--vector-dir", str(folder / "v")]
    with local_server([model, *flags], folder / "log") as server, Client(server.url) as client:
        info = client.info()
        client.push_vector("agreement", {info.default_layer: np.full(info.model.width, 0.1)})
        yield server


def scripted_server():
    """Prompts queue for 0.6 ms a token. A reply's token takes 18 ms, and 1 for each other reply."""
    prefill, replying = asyncio.Lock(), []

    async def script(body):
        words, tokens = len(body["prompt"].split()), body["max_tokens"]
        async with prefill:
            await asyncio.sleep(0.0006 * words)
        replying.append(None)
        yield token().replace(b"{", b'{"steering": [{}], ', 1)
        for _ in range(tokens - 1):
            await asyncio.sleep(0.017 + 0.001 * len(replying))
            yield token()
        replying.pop()
        yield usage(words, tokens) + DONE

    return fake_openai(script)


def write_prompts(path, count, length):
    """In ShareGPT's form, which vLLM reads without pandas."""
    reply = {"from": "gpt", "value": "Not sent."}
    prompts = [{"from": "human", "value": random_text(length).strip()} for _ in range(count)]
    path.write_text(json.dumps([{"conversations": [prompt, reply]} for prompt in prompts]))


def measure(tool, arguments, folder):
    """One run, under a salt of its own so that it finds nothing in the prefix cache."""
    name = uuid.uuid4().hex
    body = {"cache_salt": name, "steering": [{"vector_id": "agreement", "alpha": 1.0}]}
    command = [sys.executable, *COMMANDS[tool].split(), *arguments, "--num-warmups", "0"]
    command += ["--extra-body", json.dumps(body)]
    command += ["--result-dir", folder, "--result-filename", f"{name}.json"]
    env = {**os.environ, **stock_vllm_env()}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{tool} failed:\n{done.stdout}{done.stderr}")
    saved = json.loads((folder / f"{name}.json").read_text())
    return saved["results"][0] if tool == "steerline" else saved


def compare(arguments, repeats, folder):
    """Print the table, and return the largest difference."""
    measure("steerline", arguments, folder)  # warms the server
    runs = {tool: [] for tool in COMMANDS}
    for _ in range(repeats):
        for tool, results in runs.items():
            results.append(measure(tool, arguments, folder))
    print(f"{'':20} {'vllm':>10} {'spread':>7} {'steerline':>10} {'spread':>7} {'difference':>10}")
    differences = []
    for figure in FIGURES:
        medians, cells = [], ""
        for results in runs.values():
            values = [result[figure] for result in results]
            medians.append(statistics.median(values))
            cells += f" {medians[-1]:10.2f} {np.ptp(values) / medians[-1]:7.1%}"
        differences.append(medians[1] / medians[0] - 1)
        print(f"{figure:20}{cells} {differences[-1]:+10.1%}", flush=True)
    return max(map(abs, differences))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--traffic", nargs="+", choices=TRAFFIC, default=list(TRAFFIC))
    parser.add_argument("--backend", choices=["openai", "openai-chat"], default="openai")
    parser.add_argument("--scripted", action="store_true", help="with --backend openai")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--num-prompts", type=int, default=32)
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=16)
    options = parser.parse_args()

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_prompts(folder / "prompts.json", options.num_prompts, options.input_len)
        # On shared cores the heavier client slows the server, and the two measure different things.
        *server_cores, client_core = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, server_cores or [client_core])
        server = scripted_server() if options.scripted else real_server(options.model, folder)
        url = stack.enter_context(server).url
        os.sched_setaffinity(0, [client_core])
        route = "chat/completions" if options.backend == "openai-chat" else "completions"
        arguments = (
            f"{SHARED} --base-url {url} --backend {options.backend} --endpoint /v1/{route} "
            f"--num-prompts {options.num_prompts} --output-len {options.output_len}"
        ).split()
        arguments += ["--model", options.model, "--dataset-path", folder / "prompts.json"]
        worst = 0
        for name in options.traffic:
            print(f"\n{name}: {TRAFFIC[name]}")
            worst = max(worst, compare(arguments + TRAFFIC[name].split(), options.repeats, folder))
    print(f"\nThe largest difference is {worst:.1%}; {TOLERANCE:.0%} is allowed.")
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
