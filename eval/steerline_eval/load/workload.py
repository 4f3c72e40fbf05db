"""The requests to send at a point."""

import itertools
import math
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from steerline import Steer, SteerlineError
from steerline_eval.load.options import MAX_REQUESTS, MAX_TOKENS, PROMPTS, LoadOptions, Point
from steerline_eval.load.prompts import Conversation, random_text, read_conversations, synthetic
from steerline_eval.load.steerings import vary
from steerline_eval.load.stream import Request

MIN_PROMPTS = 10  # when a duration decides how many


class Workload:
    def __init__(self, options: LoadOptions) -> None:
        self.options = options
        self.rows = read_conversations(options.dataset_path) if options.dataset_path else []
        if not options.disable_shuffle:
            order = np.random.default_rng(options.seed).permutation(len(self.rows))
            self.rows = [self.rows[n] for n in order]
        self.turns = max((len(row.turns) for row in self.rows), default=options.turns)
        chat_route = (options.endpoint or "").endswith("chat/completions")
        chat_by_default = bool(chat_route or self.rows or self.turns > 1 or options.system_prompt)
        self.chat = options.backend == "openai-chat" if options.backend else chat_by_default
        if self.turns > 1 and not self.chat:
            raise SteerlineError("Conversations of several turns need --backend openai-chat.")
        for point in options.points():
            self.count(point, options.duration)  # refuse now, not an hour into the sweep

    def count(self, point: Point, duration: float | None) -> int:
        """How many conversations to start."""
        count = self.options.num_prompts or min(len(self.rows) or PROMPTS, PROMPTS)
        if duration:
            count = max(math.ceil(min(point.request_rate * duration, 1e15)), MIN_PROMPTS)
        requests = max(count, self.options.num_warmups) * self.turns
        tokens = requests * ((point.input_len or 0) + self.options.random_prefix_len)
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
        options = self.options
        rows = self._conversations(point, count)
        shared = (options.system_prompt or "") + random_text(options.random_prefix_len)
        ranks = np.random.default_rng(options.seed).permutation(count)
        steered = ranks < round(point.steered_share * count)
        steering = itertools.cycle(vary(steerings, point.distinct_steerings))
        ignore_eos = not self.rows if options.ignore_eos is None else options.ignore_eos
        salt = uuid.uuid4().hex
        requests = []
        for n in range(count):
            lap, index = divmod(n, len(rows))
            row = rows[index]
            body = {
                **self._opening(row, shared),
                "max_tokens": row.output_len,
                "ignore_eos": ignore_eos or None,
                "temperature": options.temperature,
                "steering": next(steering) if steered[n] else None,
                # A prompt that an earlier point, or lap of the file, left in the prefix cache
                # would look fast.
                "cache_salt": f"{salt}-{lap}",
            }
            follow_ups = [{"role": "user", "content": turn} for turn in row.turns[1:]]
            requests.append(Request(body | options.extra_body, follow_ups))
        return requests

    def _conversations(self, point: Point, count: int) -> list[Conversation]:
        options = self.options
        if point.input_len and point.output_len:
            lengths = point.input_len, point.output_len
            return synthetic(
                count, options.turns, *lengths, options.random_range_ratio, options.seed
            )
        rows = self.rows[:count]
        return [replace(row, output_len=point.output_len or row.output_len) for row in rows]

    def _opening(self, row: Conversation, shared: str) -> dict[str, Any]:
        system = "\n\n".join(filter(None, [shared, row.system]))
        if not self.chat:
            return {"prompt": system + row.turns[0]}
        first = [{"role": "system", "content": system}] if system else []
        return {"messages": [*first, {"role": "user", "content": row.turns[0]}]}
