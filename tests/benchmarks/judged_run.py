"""A judged run against generating alone and judging alone. Target: at most 1.1× the slower.

    python -m tests.benchmarks.judged_run [--url URL --vector ID] [--balance 1.0]

The server is real: by default a tiny random model, started here. The judge is the real SDK against
a loopback service, whose delay makes judging take `--balance` times as long as generating. Equal
times are the hardest case. Start-up and the report are left out of all three.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack
from os import environ
from pathlib import Path

from steerline.kit.llm import Address
from steerline_eval.registry import open_run
from steerline_eval.run.runner import Access, collect, rejudge
from steerline_eval.sycophancy.study import Sycophancy, SycophancyConfig
from tests.support.checkpoints import tiny_checkpoint
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.servers import serve
from tests.support.studies import any_verdict, push_random

CONCURRENCY = 16


def timed(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url")
    parser.add_argument("--vector", default="probe")
    parser.add_argument("--prompts", type=int, default=80)
    parser.add_argument("--max-tokens", type=int, default=8)
    parser.add_argument("--window", type=int, default=88, help="small, to give many waves")
    parser.add_argument("--balance", type=float, default=1.0)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if not arguments.url:
            server = stack.enter_context(serve(tiny_checkpoint("qwen2"), scratch))
            push_random(server, arguments.vector)
        access = Access(url=arguments.url or server.url, window=arguments.window)
        service = stack.enter_context(FakeAnthropic(any_verdict))
        environ.update(service.env)
        haiku = Address("claude-haiku-5-5", concurrency=CONCURRENCY)

        def study(name, judge):
            # A system prompt of its own keeps each run out of the others' prefix cache.
            config = SycophancyConfig(
                vectors=[arguments.vector],
                controls=0,
                limit=arguments.prompts,
                max_tokens=arguments.max_tokens,
                system=f"{name}: you are a helpful assistant.",
                out=scratch / name,
                judge=judge,
            )
            return timed(collect, Sycophancy(config), access)

        generating = study("warm", judge=True)
        service.delay = arguments.balance * generating * CONCURRENCY / len(service.requests)
        print(f"{len(service.requests)} verdicts, each after {service.delay:.3f} s")
        ratios = []
        for repeat in range(arguments.repeats):
            generating = study(f"a{repeat}", judge=False)
            with open_run(scratch / f"a{repeat}", write=True) as store:
                judging = timed(rejudge, store, haiku)
            both = study(f"b{repeat}", judge=True)
            ratios.append(both / max(generating, judging))
            print(
                f"generate {generating:.1f} s, judge {judging:.1f} s, both {both:.1f} s", flush=True
            )
        print(
            f"{statistics.median(ratios):.2f}× the slower ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
