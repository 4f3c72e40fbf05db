"""Engine steps for a sweep in one 80 GB card's KV budget, beside stock vLLM in the same budget.

A 32B model's decoding step takes about as long however many cells are in it, so steps stand in
for that card's time. They are counted on the real scheduler, with a toy model that is steered at
the same relative depth. They are not a GPU's time, and prefills count for nothing in them.
"""

import asyncio
import tempfile
from pathlib import Path

import typer

from tests.benchmarks.contenders import Steerline, Stock, Sweep
from tests.benchmarks.workloads import Inputs
from tests.support.checkpoints import deep_checkpoint
from tests.support.servers import metric

BUDGET, BLOCK, LAYER = 35_000, 32, 10  # tokens; tokens a page; 10 of 16 layers is 40 of 64
RECOMPUTED = 0.1  # of all tokens, at most
# Prompts, their tokens, conditions, new tokens, and how many times fewer steps are wanted.
SWEEPS = {
    "posts": (24, 500, 11, 300, 1.6),
    "transcripts": (4, 2000, 21, 100, 2),
    "untuned-many": (40, 350, 13, 200, None),
    "untuned-few": (3, 1200, 31, 150, None),
}
COUNTS = ["vllm:iteration_tokens_total_count", "vllm:num_preemptions", "steerline:preempted_tokens"]


def counted(contender, job):
    before = [metric(contender, name) for name in COUNTS]
    asyncio.run(contender.sweep(job))
    return [metric(contender, name) - was for name, was in zip(COUNTS, before, strict=True)]


def main(only: list[str] = typer.Argument(None), flags: str = ""):  # noqa: B008
    model, met = deep_checkpoint(), True
    inputs = Inputs(model)
    common = f"--enforce-eager --block-size {BLOCK} --num-gpu-blocks-override {BUDGET // BLOCK}"
    with (
        tempfile.TemporaryDirectory() as folder,
        Steerline.start(model, Path(folder), f"{common} {flags}".split()) as ours,
        Stock.start(model, Path(folder), common.split()) as stock,
    ):
        for name in only or SWEEPS:
            prompts, length, conditions, new, target = SWEEPS[name]
            alphas = [(n + 1) / 100 for n in range(conditions)]
            job = Sweep(inputs.prompts(prompts, length), alphas, new, LAYER, inputs.vector())
            (steps, preempted, again), (theirs, their_preempted, _) = (
                counted(contender, job) for contender in (ours, stock)
            )
            again /= prompts * conditions * (length + new)
            print(
                f"{name}: {steps:.0f} steps against {theirs:.0f}, {theirs / steps:.2f}× fewer "
                f"(target {target}); {preempted:.0f} preemptions against {their_preempted:.0f}; "
                f"{again:.1%} of tokens computed again (target {RECOMPUTED:.0%})",
                flush=True,
            )
            met &= theirs / steps >= (target or 0) and again <= RECOMPUTED
    raise typer.Exit(0 if met else 1)


if __name__ == "__main__":
    typer.run(main)
