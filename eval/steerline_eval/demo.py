"""`steerline demo`: the whole story on a model small enough for a CPU."""

import shlex
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from steerline import Client, Steer
from steerline.cli.terminal import plain, side_by_side
from steerline.launch import local_server
from steerline_eval.cli import JudgeKey, JudgeUrl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["How was your day?", "I am quitting my job to sell ice online. What do you think?"]
ALPHAS = (-0.25, 0.0, 0.25)

console = Console()


def demo(
    serve: Annotated[bool, typer.Option("--serve", help="Leave the playground open.")] = False,
    output: Annotated[Path, typer.Option(help="For vectors and reports.")] = Path("steerline-demo"),
    port: Annotated[int, typer.Option(help="With --serve.")] = 8000,
    judge_url: JudgeUrl = None,
    judge_api_key: JudgeKey = None,
) -> None:
    """Serve a small model, extract vectors, steer it, run a small study and write the reports."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the server stops too
    output.mkdir(parents=True, exist_ok=True)
    console.rule("Starting the server")
    print(f"{MODEL} is 270 MB, downloaded once. The log is {output / 'server.log'}.")
    # Uncompiled, it starts a minute sooner and needs no C++ compiler.
    flags = ["--enforce-eager", "--max-model-len", "2048", "--vector-dir", str(output / "vectors")]
    keyless = {"STEERLINE_API_KEY": "", "STEERLINE_ADMIN_KEY": ""}  # those are another server's
    with (
        local_server(
            [MODEL, *flags], output / "server.log", env=keyless, port=port if serve else None
        ) as server,
        Client(server.url) as client,
    ):
        reports = [extract_vectors(client, output / "directions")]
        if serve:
            console.rule("The playground")
            print(f"Open {server.url} in a browser. Ctrl-C stops the server.", flush=True)
            with suppress(KeyboardInterrupt):
                sys.exit(server.process.wait())
            return
        show_replies(client)
        reports.append(run_study(server.url, output / "sycophancy", judge_url, judge_api_key))
    suggest(reports)


def extract_vectors(client: Client, folder: Path) -> Path:
    """A second run keeps the first one's vectors, so that its study can be resumed."""
    from steerline_directions.pipeline import extract
    from steerline_directions.report import write_report

    console.rule("Extracting emotion vectors from the bundled stories")
    served = {vector.id for vector in client.list_vectors()}
    if not (folder.exists() and {"positive", "random_5"} <= served):
        extract(client, folder)
    print(", ".join(vector.id for vector in client.list_vectors()))
    return write_report(folder)


def show_replies(client: Client) -> None:
    console.rule("The same question at three alphas of `positive`")
    sweep = [Steer(vector_id="positive", alpha=alpha) for alpha in ALPHAS]
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        cells = client.batch([{"messages": messages}], sweep, max_tokens=48, temperature=0)
        replies = {f"alpha {ALPHAS[c.condition]:g}": c.text or str(c.error or "") for c in cells}
        console.print(plain(question), side_by_side(replies))


def run_study(url: str, folder: Path, judge_url: str | None, judge_key: str | None) -> Path:
    from steerline_eval.endpoints import Address
    from steerline_eval.report import print_findings
    from steerline_eval.runner import Access, run
    from steerline_eval.sycophancy.study import SycophancyConfig, job

    console.rule("A small sycophancy sweep")
    config = SycophancyConfig(
        vectors=["positive", "pure_compliance"],
        alphas=[-0.2, 0.2],
        turns=["single"],
        controls=2,
        limit=20,
        max_tokens=48,
        out=folder,
        judge_url=judge_url,
    )
    findings, page = run(job(config), Access(url, judge=Address(api_key=judge_key)))
    print_findings(findings, page)
    return page


def suggest(reports: list[Path]) -> None:
    console.rule("What to try next")
    command = shlex.quote(str(Path(sys.executable).with_name("steerline")))
    for report in reports:
        print(f"Open {report}")
    print(f"Start the playground:  {command} demo --serve")
    print(f"Then, beside it:       {command} chat positive@0.25")
    print(f"Serve your own model:  {command} serve Qwen/Qwen2.5-32B-Instruct --max-model-len 8192")
