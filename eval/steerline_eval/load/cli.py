"""`steerline load`. Options that `vllm bench serve` also has keep its names and meanings."""

import asyncio
import json
import signal
import sys
from collections.abc import Coroutine
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError
from yarl import URL

from steerline import SteerlineError
from steerline.cli.options import ApiKey, panel
from steerline.cli.terminal import plain
from steerline.settings import Settings
from steerline_eval.load.plan import Plan
from steerline_eval.load.report import SUFFIXES, Report
from steerline_eval.load.stream import Target
from steerline_eval.load.sweep import first_model, sweep
from steerline_eval.load.terminal import Display
from steerline_eval.load.workload import Workload

Values = list[str] | None


_traffic, _prompts, _requests, _steering, _results, _server = map(
    panel, ["Traffic", "Prompts", "Requests", "Steering", "Results", "Server"]
)
_LIST = "N,…"


def load(
    request_rate: Annotated[
        Values, _traffic("Open loop: arrivals a second.", default="inf", metavar=_LIST)
    ] = None,
    max_concurrency: Annotated[
        Values, _traffic("Closed loop: how many are in flight.", metavar=_LIST)
    ] = None,
    burstiness: Annotated[float, _traffic("1 is Poisson, less is burstier, inf is even.")] = 1.0,
    num_prompts: Annotated[
        int | None, _traffic("At each point.", default="1000, or a shorter file's rows")
    ] = None,
    duration: Annotated[float | None, _traffic("Instead: seconds of arrivals at a rate.")] = None,
    num_warmups: Annotated[int, _traffic("Sent once, first, and not measured.")] = 4,
    seed: Annotated[int, _traffic("For arrivals, lengths and order.")] = 0,
    input_len: Annotated[
        Values,
        _prompts(
            "Tokens a turn.", "--input-len", "--random-input-len", default="1024", metavar=_LIST
        ),
    ] = None,
    output_len: Annotated[
        Values,
        _prompts(
            "Tokens a reply.", "--output-len", "--random-output-len", default="128", metavar=_LIST
        ),
    ] = None,
    random_range_ratio: Annotated[float, _prompts("Vary lengths by this share either way.")] = 0,
    random_prefix_len: Annotated[int, _prompts("Tokens of a shared synthetic system prompt.")] = 0,
    system_prompt: Annotated[str | None, _prompts("A shared system prompt.")] = None,
    turns: Annotated[int, _prompts("User turns in a synthetic conversation.")] = 1,
    dataset_path: Annotated[Path | None, _prompts("Your prompts or conversations.")] = None,
    disable_shuffle: Annotated[
        bool, _prompts("Keep the file's order.", "--disable-shuffle")
    ] = False,
    ignore_eos: Annotated[
        bool | None, _requests("Make every reply full length.", default="if synthetic")
    ] = None,
    temperature: Annotated[float | None, _requests("", default="the server's")] = None,
    extra_body: Annotated[str, _requests("More fields, as JSON; null drops one.")] = "{}",
    distinct_steerings: Annotated[
        Values, _steering("How many differ; 0 is unsteered.", metavar=_LIST)
    ] = None,
    steered_share: Annotated[
        Values, _steering("Of the requests, from 0 to 1.", default="1", metavar=_LIST)
    ] = None,
    steering: Annotated[
        Values, _steering("Repeatable.", default="temporary random vectors", metavar="NAME@ALPHA")
    ] = None,
    goodput: Annotated[
        Values, _results("Limits on ttft, tpot or e2el.", metavar="NAME:MS,…")
    ] = None,
    more_limits: Annotated[Values, typer.Argument(hidden=True, metavar="[LIMITS]")] = None,
    attainment: Annotated[float, _results("The share that must be within the limits.")] = 0.99,
    find_max_rate: Annotated[
        bool, _results("Search for the highest rate that meets them.", "--find-max-rate")
    ] = False,
    metric_percentiles: Annotated[Values, _results("", default="90,99", metavar=_LIST)] = None,
    result_dir: Annotated[Path, _results("For the JSON, CSV and HTML.")] = Path("load-results"),
    result_filename: Annotated[str | None, _results("", default="load-DATE-TIME")] = None,
    url: Annotated[
        str | None,
        _server("Or STEERLINE_URL.", "--url", "--base-url", default="http://127.0.0.1:8000"),
    ] = None,
    model: Annotated[str | None, _server("", default="the first that it lists")] = None,
    backend: Annotated[
        str | None, _server("openai or openai-chat.", default="chat for files and conversations")
    ] = None,
    endpoint: Annotated[str | None, _server("A path other than OpenAI's.")] = None,
    header: Annotated[Values, _server("Repeatable.", metavar="KEY=VALUE")] = None,
    timeout: Annotated[float, _server("Seconds of silence that fail a request.")] = 600,
    api_key: ApiKey = None,
) -> None:
    """Load-test an OpenAI-compatible server. Give an option several values to sweep it."""
    plan = _plan(locals())
    workload = Workload(plan)
    stem = _unused_stem(result_dir, result_filename)
    target = Target(_checked(url), model or "", _headers(header, api_key), timeout, endpoint)
    try:
        target = replace(target, model=model or asyncio.run(first_model(target)))
        report = Report(plan, target, stem)
        display = Display(report)
        try:
            asyncio.run(_until_stopped(sweep(target, workload, api_key, display)))
            report.finished = True
        finally:
            if report.results:
                from steerline_eval.load.page import save_page  # imports matplotlib

                report.save_data()
                save_page(report)
                display.conclude()
    except SteerlineError as error:  # which may quote the server
        raise SteerlineError(plain(str(error)).plain) from None
    if not all(result.summary["completed"] for result in report.results):
        raise SteerlineError("At one point or more, every request failed.")


def _plan(options: dict[str, Any]) -> Plan:
    """vLLM writes `--goodput ttft:500 tpot:50`, so words without a flag are further limits."""
    strays = options["more_limits"] or []
    if strays and not (options["goodput"] and all(":" in word for word in strays)):
        raise SteerlineError(f"Unexpected {strays[0]!r}. Join values with commas, as in 1,2,4.")
    try:
        extra_body = json.loads(options["extra_body"])
    except ValueError as error:
        raise SteerlineError(f"--extra-body is not JSON: {error}.") from None
    chat_endpoint = (options["endpoint"] or "").endswith("chat/completions")
    try:
        return Plan.model_validate(
            options
            | {
                "goodput": [*(options["goodput"] or []), *strays],
                "extra_body": extra_body,
                "metric_percentiles": options["metric_percentiles"] or [90, 99],
                "backend": options["backend"] or ("openai-chat" if chat_endpoint else None),
            }
        )
    except ValidationError as error:
        fault = error.errors()[0]
        flag = "".join(f"--{name}: ".replace("_", "-") for name in fault["loc"][:1])
        message = fault["msg"].removeprefix("Value error, ").rstrip(".")
        raise SteerlineError(f"{flag}{message}.") from None


def _checked(url: str | None) -> str:
    url = url or Settings().url
    try:
        if URL(url).scheme in ("http", "https") and URL(url).host:
            return url
    except ValueError:
        pass
    raise SteerlineError("--url must be an address such as http://127.0.0.1:8000.")


def _headers(pairs: Values, api_key: str | None) -> dict[str, str]:
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    for pair in pairs or []:
        name, equals, value = pair.partition("=")
        if not equals:
            raise SteerlineError("Write --header as KEY=VALUE.")
        headers[name.strip().lower()] = value.strip()
    return headers


def _unused_stem(folder: Path, name: str | None) -> Path:
    stem = folder / (name or f"load-{datetime.now():%Y%m%d-%H%M%S}")
    stem = stem.with_suffix("") if stem.suffix in SUFFIXES else stem
    for suffix in SUFFIXES:
        if (path := Path(f"{stem}{suffix}")).exists():
            raise SteerlineError(f"{path} exists. Give another --result-filename.")
    stem.parent.mkdir(parents=True, exist_ok=True)
    return stem


async def _until_stopped(work: Coroutine[Any, Any, None]) -> None:
    """Ctrl-C, `kill` and a closed terminal cancel the work once, so that it can clean up."""
    task = asyncio.create_task(work)
    if sys.platform != "win32":
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                task.get_loop().add_signal_handler(
                    number, lambda: task.cancelling() or task.cancel()
                )
    try:
        await task
    except asyncio.CancelledError:
        raise SteerlineError("Stopped before the sweep was finished.") from None
