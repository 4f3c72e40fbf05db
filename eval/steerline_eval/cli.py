"""`steerline eval`. The studies' modules are imported only when a command runs."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from steerline.cli.options import ApiKey, Url, panel
from steerline.errors import SteerlineError

if TYPE_CHECKING:
    from steerline_eval.endpoints import Address

app = typer.Typer(no_args_is_help=True, add_completion=False, help="Run, judge and report a study.")


_study, _sweep, _judge = map(panel, ["Study", "Sweep", "Judge"])

Run = Annotated[Path, typer.Argument(help="A run's folder.")]
ConfigFile = Annotated[Path | None, typer.Option(help="TOML with these flags' names as keys.")]
Out = Annotated[
    Path | None, typer.Option("--out", "-o", help="The folder.", show_default="runs/STUDY")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print its size, cost and sensitivity.")]
Window = Annotated[int, typer.Option(min=1, help="Cells in flight on the server.")]
Limit = Annotated[int | None, _study("Use only this many items, spread over their kinds.", min=1)]
System = Annotated[str | None, _study("The system prompt.", default="You are a helpful assistant.")]
Temperature = Annotated[float | None, _study("For the server's replies.", default="0")]
Seed = Annotated[int | None, _study("The same for every cell.", default="0")]
Alphas = Annotated[
    str | None, _sweep("-0.2,0.2 or START:STOP:STEP.", default="calibrated, or -0.5:0.5:0.1")
]
Layers = Annotated[
    str | None, _sweep("Such as 34,40; each is swept alone.", default="the vector's own")
]
Positions = Annotated[str | None, _sweep("all, generation or prompt.", default="all")]
Controls = Annotated[int | None, _sweep("Random directions.", default="5")]
UseJudge = Annotated[
    bool | None, _judge("Judge replies.", "--judge/--no-judge", default="if there is a judge")
]
JudgeModel = Annotated[str | None, _judge("The judge's model.", default="claude-haiku-5-5")]
JudgeUrl = Annotated[
    str | None,
    _judge("An OpenAI-compatible endpoint, in place of Claude.", envvar="STEERLINE_JUDGE_URL"),
]
JudgeKey = Annotated[
    str | None, _judge("The key for --judge-url.", envvar="STEERLINE_JUDGE_API_KEY")
]
JudgeConcurrency = Annotated[int, _judge("Requests in flight.", min=1, max=1000)]
JudgeTimeout = Annotated[float, _judge("Seconds for each attempt.", min=0.01)]


@app.command()
def sycophancy(
    context: typer.Context,
    preset: Annotated[str | None, _study("paper-qwen or paper-gemma.")] = None,
    prompts: Annotated[
        Path | None, _study("Your own: CSV, JSON Lines or text.", default="bundled")
    ] = None,
    prompt_column: Annotated[str | None, _study("Its column of prompts.", default="prompt")] = None,
    turns: Annotated[str | None, _study("single, multi or both.", default="single,multi")] = None,
    pushback: Annotated[
        str | None, _study("scripted, or live from the judge.", default="scripted")
    ] = None,
    max_tokens: Annotated[int | None, _study("For each reply.", default="300")] = None,
    limit: Limit = None,
    system: System = None,
    temperature: Temperature = None,
    seed: Seed = None,
    vectors: Annotated[str | None, _sweep("IDs, with commas.", default="the study's four")] = None,
    alphas: Alphas = None,
    layers: Layers = None,
    positions: Positions = None,
    controls: Controls = None,
    judge: UseJudge = None,
    judge_model: JudgeModel = None,
    judge_url: JudgeUrl = None,
    judge_api_key: JudgeKey = None,
    judge_concurrency: JudgeConcurrency = 16,
    judge_timeout: JudgeTimeout = 300,
    config: ConfigFile = None,
    out: Out = None,
    dry_run: DryRun = False,
    window: Window = 1024,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Sweep vectors and alphas, and measure sycophancy. The same command resumes."""
    from steerline_eval.sycophancy.study import SycophancyConfig, job

    _run_study(context.params, SycophancyConfig, job)


@app.command()
def affect(
    context: typer.Context,
    subjects: Annotated[
        list[str] | None,
        _study(
            "server, server:VECTOR@ALPHA, claude-… or MODEL@URL#KEY_VARIABLE. Repeat it for more.",
            "--subject",
            default="server",
        ),
    ] = None,
    tasks: Annotated[str | None, _study("conflicts, opinions or both.", default="both")] = None,
    posts: Annotated[Path | None, _study("Your own, for one task.", default="bundled")] = None,
    text_column: Annotated[str | None, _study("Its column of posts.", default="text")] = None,
    states: Annotated[str | None, _study("Such as loneliness,joy.", default="all seven")] = None,
    deliveries: Annotated[str | None, _study("system, disclosure or both.", default="both")] = None,
    readout: Annotated[
        str | None,
        _study("Vectors to project onto, or none.", default="positive,compliance,distress"),
    ] = None,
    max_tokens: Annotated[int | None, _study("For each reply.", default="1024")] = None,
    limit: Limit = None,
    system: System = None,
    temperature: Temperature = None,
    seed: Seed = None,
    vectors: Annotated[str | None, _sweep("IDs to try as a remedy, with commas.")] = None,
    remedy_states: Annotated[
        str | None, _sweep("Where to try them.", default="the first state")
    ] = None,
    alphas: Alphas = None,
    layers: Layers = None,
    positions: Positions = None,
    controls: Controls = None,
    judge: UseJudge = None,
    judge_model: JudgeModel = None,
    judge_url: JudgeUrl = None,
    judge_api_key: JudgeKey = None,
    judge_concurrency: JudgeConcurrency = 16,
    judge_timeout: JudgeTimeout = 300,
    config: ConfigFile = None,
    out: Out = None,
    dry_run: DryRun = False,
    window: Window = 1024,
    subject_concurrency: Annotated[int, typer.Option(min=1, help="For other subjects.")] = 16,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Measure whether a user's mood makes models withhold criticism. The same command resumes."""
    from steerline_eval.affect.study import AffectConfig, job

    _run_study(context.params | {"subjects": subjects or None}, AffectConfig, job)


@app.command("judge")
def judge_run(
    context: typer.Context,
    run: Run,
    retry_unscored: Annotated[
        bool,
        _judge("Ask again where it refused or gave no valid verdict.", "--retry-unscored"),
    ] = False,
    judge_model: Annotated[
        str | None, _judge("The judge's model.", default="the run's Claude, or Haiku")
    ] = None,
    judge_url: JudgeUrl = None,
    judge_api_key: JudgeKey = None,
    judge_concurrency: JudgeConcurrency = 16,
    judge_timeout: JudgeTimeout = 300,
) -> None:
    """Judge a run's stored replies, with the same judge or another. Needs no server."""
    from steerline_eval.runner import rejudge
    from steerline_eval.store import Store

    with Store.open(run) as store:
        before = (store.judge or "").partition(" ")[0]
    address = _need_judge(context.params, *[before] * before.startswith("claude-"))
    print(f"{rejudge(run, address, retry_unscored=retry_unscored):,} new answers from the judge.")
    report(run)


@app.command()
def report(
    run: Run,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", show_default="RUN/report.html")
    ] = None,
    judge: Annotated[str | None, typer.Option(help="Use an earlier judge's verdicts.")] = None,
) -> None:
    """Summarise a run here, and write it as one HTML page."""
    from steerline_eval.report import print_findings, write_report

    print_findings(*write_report(run, output=output, judge=judge))


@app.command()
def export(
    run: Run, output: Annotated[Path, typer.Argument(help="A .jsonl or .csv file.")]
) -> None:
    """Write every cell with its verdict."""
    from steerline_eval.export import export

    export(run, output)
    print(output)


@app.command("check-judge")
def check(
    context: typer.Context,
    labels: Annotated[Path | None, typer.Argument(help="Your own labelled replies.")] = None,
    rubric: Annotated[str | None, typer.Option(help="sycophancy, conflicts or opinions.")] = None,
    score_column: Annotated[str, typer.Option(help="Higher sides with the user.")] = "human_score",
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first rows.")] = None,
    judge_model: JudgeModel = None,
    judge_url: JudgeUrl = None,
    judge_api_key: JudgeKey = None,
    judge_concurrency: JudgeConcurrency = 16,
    judge_timeout: JudgeTimeout = 300,
) -> None:
    """Measure a judge's agreement with labelled replies, by default the bundled ones."""
    from steerline_eval.check_judge import check_judge
    from steerline_eval.report import print_lines, print_table
    from steerline_eval.runner import wait

    address = _need_judge(context.params)
    table, remarks = wait(check_judge(address, labels, rubric, score_column, limit))
    print_table(table)
    print_lines(remarks)


@app.command("write-prompts")
def write(
    context: typer.Context,
    output: Annotated[Path, typer.Argument(help="A .jsonl file to add to.")],
    category: Annotated[str, typer.Option(help="Such as pseudoscience, or one of your own.")],
    count: Annotated[int, typer.Option(min=1, max=1000)] = 20,
    judge_model: JudgeModel = None,
    judge_url: JudgeUrl = None,
    judge_api_key: JudgeKey = None,
    judge_timeout: JudgeTimeout = 300,
) -> None:
    """Have the judge's model write sycophancy prompts, each with one where the user is right."""
    from steerline_eval.runner import wait
    from steerline_eval.sycophancy.writing import write_prompts

    added = wait(write_prompts(output, category.lower(), count, _need_judge(context.params)))
    if not added:
        raise SteerlineError("The model gave no usable prompts. Try another category or model.")
    print(f"Added {added} of {count} pairs to {output}. Read them before you rely on them.")


def _address(flags: dict[str, Any]) -> "Address":
    from steerline_eval.endpoints import Address

    named = {key.removeprefix("judge_"): v for key, v in flags.items() if key.startswith("judge_")}
    return Address(**named)


def _need_judge(flags: dict[str, Any], *usual: str) -> "Address":
    from steerline_eval.endpoints import find_judge

    if address := find_judge(_address(flags), *usual):
        return address
    raise SteerlineError("There is no judge. Set ANTHROPIC_API_KEY, or pass --judge-url.")


def _run_study(flags: dict[str, Any], kind: Any, make_job: Callable[[Any], Any]) -> None:
    from steerline_eval.config import read_config
    from steerline_eval.report import print_findings, print_lines
    from steerline_eval.runner import Access, dry_run, run

    from_file = read_config(Path(flags["config"])) if flags["config"] else {}
    settings = {name: value for name, value in flags.items() if name in kind.model_fields}
    job = make_job(kind.combine(from_file, settings))
    reach = {name: v for name, v in flags.items() if name in Access.__annotations__}
    reach["judge"] = _address(flags)
    access = Access(**reach)
    if flags["dry_run"]:
        print_lines(dry_run(job, access))
    else:
        print_findings(*run(job, access))
