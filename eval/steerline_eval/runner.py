"""Runs a study: plan, generate, judge. Every cell is stored as it arrives, so a rerun resumes."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rich.progress import Progress

from steerline import AsyncClient, SteerlineError
from steerline.cli.terminal import note, progress_bars
from steerline_eval.cells import Cell, Condition, Request, Verdict
from steerline_eval.endpoints import Address, connect, find_judge
from steerline_eval.estimate import rehearse
from steerline_eval.judge import Judge
from steerline_eval.planning import Job, make_plan
from steerline_eval.report import write_report
from steerline_eval.results import Findings
from steerline_eval.rubric import Case
from steerline_eval.store import Store
from steerline_eval.study import Study, find_study
from steerline_eval.subjects import Remote, Served

T = TypeVar("T")

MOST_CALLS = 32  # in flight to our server, which takes 64 batches at once


@dataclass(frozen=True)
class Access:
    """How to reach the models. None of it changes a cell, so it may differ when resuming."""

    url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    judge: Address = field(default_factory=Address)  # its model and URL come from the config
    window: int = 1024  # cells in flight on our server
    subject_concurrency: int = 16  # requests in flight to each other subject


@dataclass(frozen=True)
class _Dialogue:
    item: str
    store: Store
    subjects: Mapping[str, Served | Remote]
    judge: Judge | None
    advance: Callable[[int], object]

    async def ask(self, requests: Sequence[Request]) -> Mapping[Condition, Cell]:
        cells = self.store.finished(self.item)

        def deliver(cell: Cell) -> None:
            number = self.store.add(cell)
            self.advance(1)
            if not cell.error:
                cells[cell.condition] = cell
                if self.judge:
                    self.judge.submit(number)

        missing = [request for request in requests if request.condition not in cells]
        self.advance(len(requests) - len(missing))
        for request in missing:
            if not request.condition.subject:
                deliver(Cell(self.item, request.condition, request.messages))
        async with asyncio.TaskGroup() as tasks:
            for name, subject in self.subjects.items():
                own = [request for request in missing if request.condition.subject == name]
                tasks.create_task(subject.answer(self.item, own, deliver))
        return cells

    async def consult(self, case: Case) -> Verdict | None:
        assert self.judge, "planning refuses a run that needs a judge and has none"
        return await self.judge.verdict(case)


def run(job: Job, access: Access) -> tuple[Findings, Path]:
    collect(job, access)
    return write_report(job.folder)


def collect(job: Job, access: Access) -> None:
    """Generate and judge whatever the job's folder lacks."""
    config = job.config
    named = replace(access.judge, model=config.judge_model, url=config.judge_url)
    address = find_judge(named, job.usual_judge) if config.judge else None
    if config.judge and not address:
        note("There is no ANTHROPIC_API_KEY and no --judge-url, so replies will not be judged.")
    wait(_run(job, access, address))


def dry_run(job: Job, access: Access) -> list[str]:
    """What the run would take, in words. It stores nothing, and works without a server."""
    judge = job.config.judge_model or ("that judge" if job.config.judge_url else job.usual_judge)

    async def go() -> list[str]:
        async with AsyncClient(access.url, access.api_key) as client:
            plan = await make_plan(job, client, judge, dry=True)
        size = await rehearse(job.study, plan, job.items, judged=True)
        offline = "No server answered, so the vectors were not checked."
        return [
            *[offline] * any(not subject for subject in plan.subjects.values()),
            *size.describe(plan.settings["max_tokens"], judge),
            *job.study.sensitivity(plan, job.items),
        ]

    return wait(go())


def rejudge(folder: Path, address: Address, *, retry_unscored: bool = False) -> int:
    """Judge stored replies, without the subjects. Returns how many verdicts were paid for."""

    async def go() -> int:
        async with connect(address) as endpoint:
            with Store.open(folder, write=True) as store, progress_bars() as progress:
                if retry_unscored:
                    store.reopen_unscored()
                judge = Judge(endpoint, store, find_study(store.plan.study))
                judge.finish()
                await _judge(judge, progress)
                return judge.paid

    return wait(go())


def wait(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, with the failure that stopped a task group raised by itself."""
    try:
        return asyncio.run(work)
    except ExceptionGroup as group:
        error: Exception = group
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from error.__cause__


async def _run(job: Job, access: Access, address: Address | None) -> None:
    async with AsyncExitStack() as stack:
        endpoint = await stack.enter_async_context(connect(address)) if address else None
        client = await stack.enter_async_context(AsyncClient(access.url, access.api_key))
        plan = await make_plan(job, client, endpoint.model if endpoint else None)
        calls = asyncio.Semaphore(MOST_CALLS)
        subjects: dict[str, Served | Remote] = {}
        for subject in job.subjects:
            if subject.ours:
                subjects[subject.unsteered] = Served(client, calls, plan, ())
                subjects[subject.name] = Served(client, calls, plan, subject.steering)
            else:
                other = connect(subject.address(access.subject_concurrency))
                max_tokens = plan.settings["max_tokens"]
                subjects[subject.name] = Remote(await stack.enter_async_context(other), max_tokens)
        size = await rehearse(job.study, plan, job.items, judged=False)
        plan.cells = size.cells
        store = stack.enter_context(Store.open(job.folder, start=(plan, job.items)))
        earlier = store.judges()
        judge = Judge(endpoint, store, job.study) if endpoint else None
        if judge and earlier and store.judge not in earlier:
            raise SteerlineError(
                f"{job.folder} was judged by {earlier[0]}, not {store.judge}. Name that judge to "
                f"resume, or change judges with `steerline eval judge {job.folder}`."
            )
        at_once = min(MOST_CALLS, max(2, access.window // size.widest))
        await execute(job.study, store, subjects, judge, at_once)


async def execute(
    study: Study,
    store: Store,
    subjects: Mapping[str, Served | Remote],
    judge: Judge | None,
    at_once: int,
) -> None:
    """Converse about `at_once` items at a time, while the judge reads what is stored."""
    items = iter(store.items.values())

    async def converse() -> None:
        for item in items:
            dialogue = _Dialogue(item["id"], store, subjects, judge, partial(progress.advance, bar))
            await study.converse(store.plan, item, dialogue)

    async def generate() -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(at_once):
                tasks.create_task(converse())
        if judge:
            judge.finish()

    with progress_bars() as progress:
        bar = progress.add_task("Generating", total=store.plan.cells)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(generate())
            if judge:
                tasks.create_task(_judge(judge, progress))


async def _judge(judge: Judge, progress: Progress) -> None:
    bar = progress.add_task("Judging", total=None)
    await judge.work(lambda: progress.update(bar, advance=1, total=judge.submitted))
