"""What a model's chat template does to a conversation: its thinking, and its system role."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from steerline.client import AsyncClient
from steerline.errors import SteerlineError
from steerline.kit.llm.thinking import CLOSING, OPENING, THINKING_TOKENS, without_thinking
from steerline.wire import BatchItem, BatchResult, Message, Sampling

HELLO = "Reply with the word OK."


def without_system(messages: Sequence[Message]) -> list[Message]:
    """The system prompt opens the first turn instead, as in Gemma 3's own template."""
    system = [turn["content"] for turn in messages if turn["role"] == "system"]
    first, *rest = (turn for turn in messages if turn["role"] != "system")
    return [first | {"content": "\n\n".join([*system, first["content"]])}, *rest]


@dataclass(frozen=True)
class Template:
    """The served model's, with thinking switched on or off."""

    switch: dict[str, bool]
    has_system: bool
    opening: str  # the tag with which the prompt starts the thinking, if it does
    split: bool  # the server has a parser, which takes that thinking out of the text
    thinks: bool  # some models do, whatever the switch says
    context: int

    @classmethod
    async def of(cls, client: AsyncClient, *, thinking: bool = False) -> Self:
        """Found from one short prompt and the first tokens of its reply."""
        switch = dict.fromkeys(["enable_thinking", "thinking"], thinking)  # templates know one
        said = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": HELLO}]
        for messages in (said, without_system(said)):
            request = BatchItem(messages=messages, steering=[], chat_template_kwargs=switch)
            [start] = await client.batch([request], max_tokens=6, temperature=0)
            if not (start.error and start.error.reason == "chat_template"):
                break
        if start.error:
            raise SteerlineError(f"The server cannot chat: {start.error.message}")
        ending = "".join((await client.tokenize(messages, switch))[-8:])
        opening = found[0] if (found := OPENING.search(CLOSING.split(ending)[-1])) else ""
        split = start.reasoning is not None
        thinks = bool(thinking or opening or start.reasoning or OPENING.search(start.text or ""))
        context = (await client.info()).max_model_len
        return cls(switch, messages is said, opening, split, thinks, context)

    def fit(self, messages: Sequence[Message]) -> list[Message]:
        return list(messages) if self.has_system else without_system(messages)

    def sampling(self, max_tokens: int, thinking_tokens: int = THINKING_TOKENS) -> Sampling:
        """Thinking leaves a quarter of the context to the prompt."""
        room = max(0, self.context * 3 // 4 - max_tokens)
        most = max_tokens + self.thinks * min(thinking_tokens, room)
        return Sampling(max_tokens=most, chat_template_kwargs=self.switch)

    def choice(self, text: str) -> str:
        """So that it is scored as the reply, and not as a thought."""
        closing = re.sub("^.", r"\g<0>/", self.opening)
        return f"{closing}\n\n{text}" if closing else text

    def reply(self, result: BatchResult) -> str | None:
        """None if the model did not get past its thinking."""
        text = result.text or ""
        reply = without_thinking(text, opened=bool(self.opening) and not self.split)
        thought = self.opening or result.reasoning or reply != text
        return None if thought and not reply.strip() else reply
