"""`make bench`: Steerline beside its peers, over HTTP, in alternating repeats."""

import asyncio
import json
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

from tests.benchmarks import contenders
from tests.benchmarks.workloads import workloads
from tests.support.checkpoints import SMOL
from tests.support.stacks import on_gpu

KINDS = {
    "steerline": contenders.Steerline,
    "steerline-one": contenders.Steerline,  # with one steering for every request
    "stock": contenders.Stock,
    "lens": contenders.Lens,
    "transformers": contenders.Transformers,
}


class Field:
    """The contenders for one model, each started when it is first needed."""

    def __init__(self, flags):
        self.flags, self.model, self.started, self.stack = flags, None, {}, ExitStack()

    def get(self, name, model):
        if model != self.model:
            self.stack.close()
            self.model, self.started = model, {}
        if (kind := KINDS[name]) not in self.started:
            folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
            self.started[kind] = self.stack.enter_context(kind.start(model, folder, self.flags))
        return self.started[kind]


async def measure(workload, field, repeats):
    """Seconds, and any latency figures, for each contender and repeat."""
    calls = {name: await workload.prepare(name, one) for name, one in field.items()}
    for name, one in field.items():
        if workload.kind not in vars(one).setdefault("warmed", set()):
            one.warmed.add(workload.kind)
            await calls[name]()
    runs = {name: [] for name in calls}
    for repeat in range(repeats):
        for name in list(calls)[:: 1 if repeat % 2 else -1]:
            await asyncio.sleep(1)  # an engine's threads spin for a while after its last step
            start = time.perf_counter()
            summary = await calls[name]() or {}
            figures = {key: summary[key] for key in workload.latencies}
            runs[name].append({"seconds": time.perf_counter() - start, **figures})
    return runs


def compare(workload, runs):
    """A line for each ratio: the median over repeats, its range, and whether it is met."""

    def line(label, ratios, target, met):
        verdict = "" if target is None else f"target {target}: {'met' if met else 'MISSED'}"
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        return f"  {label:<34}{median(ratios):5.2f}× {spread}  {verdict}", target is None or met

    def ratios(over, under, key):
        return [a[key] / b[key] for a, b in zip(runs[over], runs[under], strict=True)]

    for peer, least in workload.targets.items():
        if peer in runs:
            faster = ratios(peer, "steerline", "seconds")
            label = f"speed over {peer} ({median(run['seconds'] for run in runs[peer]):.1f} s)"
            yield line(label, faster, least, median(faster) >= (least or 0))
    for figure, most in workload.latencies.items():
        longer = ratios("steerline", "stock", figure)
        yield line(f"{figure} over stock's", longer, most, median(longer) <= most)


def main(
    only: Annotated[list[str] | None, typer.Argument(help="Workloads; all by default.")] = None,
    model: str = SMOL,
    repeats: Annotated[int, typer.Option(min=1)] = 3,
    peers: Annotated[str, typer.Option(help="Whom to run.")] = "stock,lens,transformers",
    stories: Annotated[Path | None, typer.Option(help="Texts to extract from.")] = None,
    posts: Annotated[Path | None, typer.Option(help="Texts for the posts workload.")] = None,
    vector: Annotated[Path | None, typer.Option(help="Its vector, as .npy.")] = None,
    flags: Annotated[str, typer.Option(help="More vLLM flags for every server.")] = "",
    output: Path = Path("bench-results"),
):
    known = workloads(model, stories, posts, vector)
    if unknown := set(only or ()) - set(known):
        raise typer.BadParameter(f"No workload {unknown}. There are: {', '.join(known)}.")
    wanted = {"steerline-one", "stock", *peers.split(",")}
    if not contenders.Lens.runs_here():
        wanted.discard("lens")
    shared_card = ["--gpu-memory-utilization", "0.25"] if on_gpu() else []
    field, all_met = Field([*shared_card, *flags.split()]), True
    output.mkdir(exist_ok=True)
    with field.stack:
        for name in only or known:
            workload = known[name]()
            names = ["steerline", *(peer for peer in workload.targets if peer in wanted)]
            started = {who: field.get(who, workload.model) for who in names}
            runs = asyncio.run(measure(workload, started, repeats))
            (output / f"{name}.json").write_text(json.dumps(runs, indent=1))
            if name == "posts":
                for cell in started["steerline"].results[:8]:
                    print(f"alpha {cell.steering[0].alpha:+}: {cell.text!r}")
            print(f"{name}: {median(run['seconds'] for run in runs['steerline']):.2f} s")
            for line, met in compare(workload, runs):
                print(line, flush=True)
                all_met &= met
    raise typer.Exit(0 if all_met else 1)


if __name__ == "__main__":
    typer.run(main)
