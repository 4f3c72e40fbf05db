"""How the subjects answer. Each turns an item's questions into cells, as they finish."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from steerline import AsyncClient, BatchItem, InvalidRequestError, Steer, SteerlineError
from steerline.kit.llm import Endpoint
from steerline_eval.study import Cell, Config, Plan, Question
from steerline_eval.study.cells import digest

Deliver = Callable[[Cell], None]

TOO_LONG = "context_length_exceeded"  # the one refusal that skips a cell, and not the run


@dataclass(frozen=True)
class Served:
    """Our server. Conditions that share a conversation go as one sweep, and so share the trunk."""

    client: AsyncClient
    calls: asyncio.Semaphore
    config: Config
    plan: Plan
    own: Sequence[Steer] = ()  # the subject's steering, beneath that of any arm

    async def answer(self, item: str, questions: Sequence[Question], deliver: Deliver) -> None:
        siblings = defaultdict(list)
        for question in questions:
            if not question.onto:
                siblings[digest(question.messages, question.choices)].append(question)
        batches = defaultdict(list)  # by sweep; lone questions make one batch without a sweep
        for group in siblings.values():
            batches[tuple(q.condition.arm for q in group) if group[1:] else ()].append(group)
        async with asyncio.TaskGroup() as tasks:
            for grid in batches.values():
                tasks.create_task(self._batch(item, grid, deliver))
            if readouts := [question for question in questions if question.onto]:
                tasks.create_task(self._project(item, readouts, deliver))

    def _steering(self, question: Question) -> list[Steer]:
        return self.plan.steering(question.condition.arm, self.config.positions)

    async def _batch(self, item: str, grid: list[list[Question]], deliver: Deliver) -> None:
        """grid: [conversations][conditions]."""
        sweep = [self._steering(question) for question in grid[0]] if grid[0][1:] else None
        bodies = []
        for first, *_ in grid:
            lone = [] if sweep else self._steering(first)
            # Even when empty: without the field, a server's default preset would apply.
            bodies.append(BatchItem(messages=first.messages, steering=[*self.own, *lone]))
            if first.choices:
                bodies[-1]["choices"] = list(first.choices)
        results = self.client.batch_stream(bodies, sweep, **self.config.sampling())
        async with self.calls, aclosing(results):
            async for result in results:
                question = grid[result.index][result.condition]
                error = result.error.message if result.error else None
                if result.error and result.error.reason != TOO_LONG:
                    raise SteerlineError(
                        f"The server failed {item!r}, {question.condition.arm}: {error}"
                    )
                answer = result.text, result.finish_reason == "length", result.choice_logprobs
                deliver(Cell(item, question.condition, question.messages, *answer, error))

    async def _project(self, item: str, questions: list[Question], deliver: Deliver) -> None:
        onto = [self.plan.pin(vector) for vector in questions[0].onto]
        try:
            async with self.calls:
                found = await self.client.activations(
                    [q.messages for q in questions],
                    pooling="last",
                    project_onto=onto,
                    steering=self.own,
                )
        except InvalidRequestError as error:
            if error.reason != TOO_LONG:
                raise
            for question in questions:
                deliver(Cell(item, question.condition, question.messages, error=str(error)))
            return
        for question, activation in zip(questions, found, strict=True):
            numbers: Any = [activation.projections[vector] for vector in onto]
            deliver(Cell(item, question.condition, question.messages, numbers=numbers))


@dataclass(frozen=True)
class Remote:
    """Someone else's model. A request that fails leaves an error, and a rerun asks again."""

    endpoint: Endpoint
    max_tokens: int

    async def answer(self, item: str, questions: Sequence[Question], deliver: Deliver) -> None:
        async def one(question: Question) -> None:
            answer = await self.endpoint.text(question.messages, self.max_tokens)
            asked = item, question.condition, question.messages
            if answer.stop:
                deliver(Cell(*asked, answer.text, answer.stop != "finished"))
            else:
                deliver(Cell(*asked, error=answer.problem))

        async with asyncio.TaskGroup() as tasks:
            for question in questions:
                tasks.create_task(one(question))
