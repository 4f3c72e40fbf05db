"""The requests to send at a point."""

import itertools
import math
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from steerline import Steer, SteerlineError
from steerline_eval.load.plan import MAX_REQUESTS, MAX_TOKENS, Plan, Point
from steerline_eval.load.prompts import Conversation, random_text, read_conversations, synthetic
from steerline_eval.load.steerings import vary
from steerline_eval.load.stream import Request

DEFAULT_PROMPTS = 1000
MIN_PROMPTS = 10  # when a duration decides how many


class Workload:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.rows = read_conversations(plan.dataset_path) if plan.dataset_path else []
        if not plan.disable_shuffle:
            order = np.random.default_rng(plan.seed).permutation(len(self.rows))
            self.rows = [self.rows[n] for n in order]
        self.turns = max((len(row.turns) for row in self.rows), default=plan.turns)
        chat_by_default = bool(self.rows or self.turns > 1 or plan.system_prompt)
        self.chat = plan.backend == "openai-chat" if plan.backend else chat_by_default
        if self.turns > 1 and not self.chat:
            raise SteerlineError("Conversations of several turns need --backend openai-chat.")
        for point in plan.points():
            self.count(point, plan.duration)  # refuse now, not an hour into the sweep

    def count(self, point: Point, duration: float | None) -> int:
        """How many conversations to start."""
        count = self.plan.num_prompts or min(len(self.rows) or DEFAULT_PROMPTS, DEFAULT_PROMPTS)
        if duration:
            count = max(math.ceil(min(point.request_rate * duration, 1e15)), MIN_PROMPTS)
        requests = max(count, self.plan.num_warmups) * self.turns
        tokens = requests * ((point.input_len or 0) + self.plan.random_prefix_len)
        if requests > MAX_REQUESTS or tokens > MAX_TOKENS:
            raise SteerlineError(
                f"One point may send {MAX_REQUESTS:,} requests and {MAX_TOKENS:,} synthetic "
                f"tokens, not {requests:,} and {tokens:,}. Lower --num-prompts, --duration or "
                "--input-len."
            )
        return count

    def requests(
        self, point: Point, count: int, steerings: Sequence[Sequence[Steer]]
    ) -> list[Request]:
        plan = self.plan
        rows = self._conversations(point, count)
        shared = (plan.system_prompt or "") + random_text(plan.random_prefix_len)
        ranks = np.random.default_rng(plan.seed).permutation(count)
        steered = ranks < round(point.steered_share * count)
        steering = itertools.cycle(vary(steerings, point.distinct_steerings))
        ignore_eos = not self.rows if plan.ignore_eos is None else plan.ignore_eos
        salt = uuid.uuid4().hex
        requests = []
        for n in range(count):
            lap, index = divmod(n, len(rows))
            row = rows[index]
            body = {
                **self._opening(row, shared),
                "max_tokens": row.output_len,
                "ignore_eos": ignore_eos or None,
                "temperature": plan.temperature,
                "steering": next(steering) if steered[n] else None,
                # A prompt that an earlier point, or lap of the file, left in the prefix cache
                # would look fast.
                "cache_salt": f"{salt}-{lap}",
            }
            follow_ups = [{"role": "user", "content": turn} for turn in row.turns[1:]]
            requests.append(Request(body | plan.extra_body, follow_ups))
        return requests

    def _conversations(self, point: Point, count: int) -> list[Conversation]:
        plan = self.plan
        if point.input_len and point.output_len:
            lengths = point.input_len, point.output_len
            return synthetic(count, plan.turns, *lengths, plan.random_range_ratio, plan.seed)
        rows = self.rows[:count]
        return [replace(row, output_len=point.output_len or row.output_len) for row in rows]

    def _opening(self, row: Conversation, shared: str) -> dict[str, Any]:
        system = "\n\n".join(filter(None, [shared, row.system]))
        if not self.chat:
            return {"prompt": system + row.turns[0]}
        first = [{"role": "system", "content": system}] if system else []
        return {"messages": [*first, {"role": "user", "content": row.turns[0]}]}
