"""Which tokens of a passage are read: all of a raw text, and only the reply in a conversation."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from steerline import Client
from steerline.wire import Message, Pooling
from steerline_directions.stories.corpus import Passage

Pooled = dict[int, NDArray[np.float32]]  # layer: [d]


@dataclass(frozen=True)
class Reader:
    client: Client
    pooling: Pooling
    skip_tokens: int

    def read(self, passages: Sequence[Passage], layers: Sequence[int]) -> list[Pooled]:
        """The passages are all raw texts, or all conversations."""
        if not passages[0].turns:
            texts = [passage.text for passage in passages]
            results = self.client.activations(
                texts, layers=layers, pooling=self.pooling, skip_tokens=self.skip_tokens
            )
            return [result.layers for result in results]
        chats = [[{"role": role, "content": text} for role, text in p.turns] for p in passages]
        starting_at = defaultdict(list)
        for index, start in enumerate(self._starts(chats)):
            starting_at[start].append(index)
        # The server's last token is the template's, so the one that we want is asked for by place.
        pooling: Pooling = "none" if self.pooling == "last" else self.pooling
        pooled = {}
        for start, indices in starting_at.items():
            results = self.client.activations(
                [chats[i] for i in indices], layers=layers, pooling=pooling, skip_tokens=start
            )
            for index, result in zip(indices, results, strict=True):
                pooled[index] = {n: np.atleast_2d(rows)[0] for n, rows in result.layers.items()}
        return [pooled[index] for index in range(len(chats))]

    def _starts(self, chats: list[list[Message]]) -> list[int]:
        """The first token to read: a reply's first or last, or with no reply the prompt's."""
        replied = [chat[-1]["role"] == "assistant" for chat in chats]
        if self.pooling == "last":
            ends = zip(self._lengths(chats), replied, strict=True)
            return [length - 1 - (self._closing if reply else 0) for length, reply in ends]
        prompts = self._lengths([[m for m in chat if m["role"] != "assistant"] for chat in chats])
        return [n if reply else self.skip_tokens for n, reply in zip(prompts, replied, strict=True)]

    def _lengths(self, chats: list[list[Message]]) -> list[int]:
        results = self.client.activations(chats, layers=[0], pooling="last")
        return [result.prompt_tokens for result in results]

    @cached_property
    def _closing(self) -> int:
        """How many tokens the chat template puts after a reply."""
        chats = [
            [{"role": "user", "content": "Choose."}, {"role": "assistant", "content": letter}]
            for letter in "AB"
        ]
        results = self.client.activations(chats, layers=[0], pooling="none")
        backwards = zip(*(reversed(result.tokens or []) for result in results), strict=False)
        return next(n for n, (a, b) in enumerate(backwards) if a != b)
