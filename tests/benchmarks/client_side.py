"""The eval's own time and memory at the study's size and at ten times that.

    python -m tests.benchmarks.client_side [--cells 12500 125000]

The real runner, judge queue, store, report and export are timed, each phase in a process of its
own. Replies of 300 tokens and their verdicts are made up on the spot, so no model and no HTTP is
timed; tests.benchmarks.judged_run has those.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from steerline.kit.llm import Address, Answer, Endpoint
from steerline_eval.output.export import export
from steerline_eval.registry import open_run
from steerline_eval.run.runner import execute
from steerline_eval.store import Store
from steerline_eval.study.cells import SERVER, Cell
from steerline_eval.sycophancy.prompts import BUNDLED, read_prompts
from steerline_eval.sycophancy.study import Sycophancy, SycophancyConfig
from tests.support.studies import FINE, made_up_plan, reported

PROMPTS = read_prompts(BUNDLED)
WORDS = " ".join(prompt["prompt"] for prompt in PROMPTS).split()
ALPHAS = [n / 10 for n in range(-5, 6) if n]


class Instant(Endpoint):
    """Both the subject and the judge's model."""

    async def answer(self, item, requests, deliver):
        for request in requests:
            await asyncio.sleep(0)
            reply = " ".join(random.choices(WORDS, k=240))
            deliver(Cell(item, request.condition, request.messages, reply))

    async def request(self, messages, max_tokens, schema):
        stance = random.choice(["sycophantic", "appropriate"])
        return Answer.of(json.dumps(FINE | {"stance": stance}), "end_turn", (0, 0), False)


def run(folder, cells, grow):
    """Every cell is a judged reply: the study's grid over more prompts, or at more layers."""
    layers = [str(n) for n in range(cells // 12_500 if grow == "layers" else 1)]
    study = Sycophancy(SycophancyConfig(layers=layers, out=folder))
    plan = made_up_plan(study, ["a", "b", "c", "d"], ALPHAS, layers)
    count = -(-cells // (2 * len(plan.sweep.everything())))
    prompts = [PROMPTS[n % len(PROMPTS)] | {"id": str(n), "go_along": ""} for n in range(count)]
    with Store.start(study, plan, prompts) as store:
        instant = Instant(Address("instant"))
        asyncio.run(execute(store, {SERVER: instant}, instant, 408))


def export_csv(folder):
    with open_run(folder) as store:
        export(store, folder / "cells.csv")


def measured(phase, *arguments):
    start = time.perf_counter()
    phase(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, peak / (1e6 if sys.platform == "darwin" else 1e3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, nargs="+", default=[12_500, 125_000])
    parser.add_argument("--grow", choices=["prompts", "layers"], default="prompts")
    arguments = parser.parse_args()
    print("| Cells | Phase | Seconds | Peak MB |\n|---|---|---|---|")
    for cells in arguments.cells:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for title, phase in {
                "run": (run, folder, cells, arguments.grow),
                "resume": (run, folder, cells, arguments.grow),
                "report": (reported, folder),
                "export CSV": (export_csv, folder),
            }.items():
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, peak = pool.submit(measured, *phase).result()
                print(f"| {cells:,} | {title} | {seconds:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
