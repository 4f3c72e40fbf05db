"""A run's figures, under the names and definitions of `vllm bench serve`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from steerline_eval.load.stream import NO_SOCKETS, Outcome
from steerline_eval.load.traffic import Run

LATENCIES = ("ttft", "tpot", "itl", "e2el")
MAX_BUSY, MAX_STALLED = 0.85, 0.1  # beyond either, the generator was the bottleneck

Summary = dict[str, Any]


def summarise(
    run: Run, goodput: Mapping[str, float] | None = None, percentiles: Sequence[float] = (99,)
) -> Summary:
    """`goodput` holds limits in ms on ttft, tpot or e2el. A figure with no data is None."""
    done = [outcome for outcome in run.outcomes if not outcome.error]
    errors = Counter(outcome.error for outcome in run.outcomes if outcome.error)
    counted = all(outcome.input_tokens is not None for outcome in done)
    read = sum(outcome.input_tokens or 0 for outcome in done)
    written = sum(outcome.output_tokens for outcome in done)
    good = sum(_within(outcome, goodput or {}) for outcome in done)
    summary: Summary = {
        "duration": run.duration,
        "completed": len(done),
        "failed": errors.total(),
        "steered": sum(outcome.steered for outcome in done),
        "total_input_tokens": read if counted else None,
        "total_output_tokens": written,
        "request_throughput": len(done) / run.duration,
        "output_throughput": written / run.duration,
        "total_token_throughput": (read + written) / run.duration if counted else None,
        "request_goodput": good / run.duration if goodput else None,
        "attainment": good / len(run.outcomes) if goodput else None,
    }
    samples: dict[str, ArrayLike] = {
        "ttft": [outcome.ttft for outcome in done],
        "tpot": [outcome.tpot for outcome in done if outcome.output_tokens > 1],
        "itl": np.frombuffer(b"".join(outcome.itl for outcome in done), np.float32),
        "e2el": [outcome.e2el for outcome in done],
    }
    for name, seconds in samples.items():
        summary |= _spread(name, np.asarray(seconds, float) * 1000, percentiles)
    limited = run.busy > MAX_BUSY or run.stalled > MAX_STALLED or NO_SOCKETS in errors
    return summary | {
        "latency_growth": _latency_growth(done),
        "held_back": run.held_back,
        "generator_busy": run.busy,
        "generator_stalled": run.stalled,
        "generator_limited": limited,
        "errors": dict(errors.most_common(10)),
    }


def _within(outcome: Outcome, limits: Mapping[str, float]) -> bool:
    return all(getattr(outcome, name) * 1000 <= limit for name, limit in limits.items())


def _spread(name: str, ms: np.ndarray, percentiles: Sequence[float]) -> Summary:
    labels = ["mean", "std", "median", *(f"p{p:g}" for p in percentiles)]
    keys = [f"{label}_{name}_ms" for label in labels]
    if not ms.size:
        return dict.fromkeys(keys)
    values = [ms.mean(), ms.std(), *np.percentile(ms, [50, *percentiles])]
    return dict(zip(keys, map(float, values), strict=True))


def _latency_growth(done: Sequence[Outcome]) -> float | None:
    """Seconds of latency gained for each second of the run: above 0 while a queue builds."""
    sent = [outcome.sent for outcome in done]
    if len(set(sent)) < 2:
        return None
    covariance = np.cov(sent, [outcome.e2el for outcome in done])
    return float(covariance[0, 1] / covariance[0, 0])
