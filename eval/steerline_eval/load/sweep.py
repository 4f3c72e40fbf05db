"""Warm up, then measure every point."""

import json
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

from steerline import AsyncClient, Steer, SteerlineError
from steerline.transport import Transport
from steerline_eval.load.metrics import summarise
from steerline_eval.load.objective import Bracket, Result, why_missed
from steerline_eval.load.options import Point
from steerline_eval.load.steerings import temporary_steerings
from steerline_eval.load.stream import Target
from steerline_eval.load.terminal import Display
from steerline_eval.load.traffic import send
from steerline_eval.load.workload import Workload

MIN_TRIAL = 30  # seconds of arrivals in a trial of a search, unless --duration says otherwise


async def sweep(target: Target, workload: Workload, display: Display) -> None:
    """Hand each result to `display` as soon as it is measured."""
    options = workload.options

    async def measure(point: Point) -> Result:
        count = workload.count(point, duration)
        requests = workload.requests(point, count, steerings)
        with display.progress(point, sum(1 + len(r.follow_ups) for r in requests)) as advance:
            run = await send(
                target,
                requests,
                request_rate=point.request_rate,
                burstiness=options.burstiness,
                max_concurrency=point.max_concurrency,
                seed=options.seed,
                on_outcome=advance,
            )
        steered = sum(bool(request.body["steering"]) for request in requests)
        summary = summarise(run, options.goodput, options.metric_percentiles)
        summary["distinct_steerings_sent"] = min(point.distinct_steerings, steered)
        missed = None
        if options.goodput:
            missed = why_missed(summary, options.attainment, count / point.request_rate)
        display.add(result := Result(point, summary, missed))
        return result

    async with AsyncExitStack() as stack:
        steerings = options.steering
        if not steerings and (most := max(point.distinct_steerings for point in options.points())):
            client = await stack.enter_async_context(AsyncClient(target.url, options.api_key, 60))
            steerings = await stack.enter_async_context(temporary_steerings(client, most))
        latency = await _warm_up(target, workload, steerings)
        duration = options.duration or (
            max(MIN_TRIAL, 10 * latency) if options.find_max_rate else None
        )
        for point in options.points():
            trials = [await measure(point)]
            while options.find_max_rate and (
                rate := Bracket.of(trials).next_rate(point.request_rate)
            ):
                trials.append(await measure(replace(point, request_rate=rate)))


async def first_model(target: Target) -> str:
    transport = Transport(target.url, None, target.timeout)
    transport.http.headers.update(target.headers)
    async with aclosing(transport.http):
        try:
            return str(json.loads(await transport.call("GET", "/v1/models"))["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise SteerlineError("The server lists no models. Name one with --model.") from None


async def _warm_up(
    target: Target, workload: Workload, steerings: Sequence[Sequence[Steer]]
) -> float:
    """Stop at a mistake before it spoils the sweep. Returns the seconds that it took."""
    if not (count := workload.options.num_warmups):
        return 0
    point = max(workload.options.points(), key=lambda point: point.distinct_steerings)
    point = replace(point, steered_share=bool(point.distinct_steerings))
    requests = workload.requests(point, count, steerings)
    run = await send(target, requests, max_concurrency=point.max_concurrency)
    if all(outcome.error for outcome in run.outcomes):
        raise SteerlineError(f"Every warm-up request failed. {run.outcomes[0].error}")
    return run.duration
