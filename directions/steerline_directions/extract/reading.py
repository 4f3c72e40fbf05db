"""Which tokens of a passage are read: all of a raw text, and only the reply in a conversation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from steerline import Client
from steerline.wire import Pooling
from steerline_directions.stories.corpus import Passage

Pooled = dict[int, NDArray[np.float32]]  # layer: [d]


@dataclass(frozen=True)
class Reader:
    client: Client
    pooling: Pooling = "mean"
    skip_tokens: int | None = None  # by default, the first token and any later attention sink
    switch: dict[str, bool] | None = None  # for the chat template

    def name(self, passage: Passage) -> str:
        """The same for two passages only if the same activations are read of them."""
        template = f"{self.switch} " if passage.turns else ""
        return f"{self.pooling} {self.skip_tokens} {template}{passage.content}"

    def read(self, passages: Sequence[Passage], layers: Sequence[int]) -> list[Pooled]:
        """The passages are all raw texts, or all conversations."""
        ask = partial(self.client.activations, layers=layers, pooling=self.pooling)
        if not passages[0].turns:
            results = ask([passage.text for passage in passages], skip_tokens=self.skip_tokens)
            return [result.layers for result in results]
        chats = [[{"role": role, "content": text} for role, text in p.turns] for p in passages]
        pooled: dict[int, Pooled] = {}
        for replied in (True, False):
            which = [i for i, c in enumerate(chats) if (c[-1]["role"] == "assistant") == replied]
            if which:
                results = ask(
                    [chats[i] for i in which],
                    positions={"messages": [-1]} if replied else None,
                    chat_template_kwargs=self.switch,
                )
                pooled.update(zip(which, (result.layers for result in results), strict=True))
        return [pooled[index] for index in range(len(chats))]
