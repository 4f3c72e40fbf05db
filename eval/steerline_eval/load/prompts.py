"""What is said to the server: synthetic conversations, or those in the user's file."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from steerline.kit.tables import Row, read_table
from steerline_eval.load.options import OUTPUT_LEN

# So common that, after a space, each is one token in an English-speaking model's vocabulary.
_WORDS = """the of and to in is that for it as was with be by on not he this are or his from at
which but have an they you were her all she there would their we him been has when who will more no
if out so up said what its about than into them can only other time new some could these two may
first then do any like my now over such our man me even most made after also did many off before
must well back through years much where your way down should because long each just state those
people too how little good world make very year still see own work men day get here old life both
between being under never know same last another while us might great since against right came take
used few house use place during high without again home around small found part once"""
_TOKENS = np.array([f" {word}" for word in _WORDS.split()], object)

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_ALIASES = [
    *("messages", "conversation", "conversations", "turns"),
    *("prompts", "text", "question", "instruction", "input"),
]


@dataclass(frozen=True)
class Conversation:
    turns: Sequence[str]  # the user's; the server writes the replies between them
    output_len: int = OUTPUT_LEN
    system: str = ""


def random_text(tokens: int) -> str:
    """New words every time, whatever the seed, so that no server has them in its cache."""
    return "".join(np.random.default_rng().choice(_TOKENS, tokens))


def synthetic(
    count: int, turns: int, input_len: int, output_len: int, range_ratio: float, seed: int
) -> list[Conversation]:
    """Lengths are uniform within `range_ratio` of those given."""
    rng = np.random.default_rng(seed)

    def around(mean: int) -> int:
        low, high = math.floor(mean * (1 - range_ratio)), math.ceil(mean * (1 + range_ratio))
        return int(rng.integers(max(low, 1), high, endpoint=True))

    return [
        Conversation([random_text(around(input_len)) for _ in range(turns)], around(output_len))
        for _ in range(count)
    ]


def read_conversations(path: Path) -> list[Conversation]:
    optional = {"output_tokens": ["output_len", "max_tokens"], "system": ["system_prompt"]}
    return [_conversation(row) for row in read_table(path, {"prompt": _ALIASES}, optional)]


def _conversation(row: Row) -> Conversation:
    prompt = row.values["prompt"]
    if isinstance(prompt, str) and re.match(r"""\[\s*\{\s*["'](role|content|from)["']""", prompt):
        try:
            prompt = json.loads(prompt)  # messages in a cell of a CSV file
        except ValueError:
            raise row.error("these messages are not JSON. Save the file as JSON Lines.") from None
    items = prompt if isinstance(prompt, list) else [row.text("prompt")]
    messages = [_message(item, row) for item in items]
    turns = [text for role, text in messages if role == "user"]
    if not turns:
        raise row.error("the conversation has no user turn. Add one or delete the row.")
    length = row.number("output_tokens") if "output_tokens" in row.values else OUTPUT_LEN
    if length < 1 or length % 1 or row.text("output_tokens").endswith(".000"):
        raise row.error("'output_tokens' must be a whole number from 1, with no separator.")
    system = [row.text("system"), *(text for role, text in messages if role == "system")]
    return Conversation(turns, int(length), "\n\n".join(filter(None, system)))


def _message(item: Any, row: Row) -> tuple[str, str]:
    """Role and text of a bare user turn, or of a message in OpenAI's or ShareGPT's form."""
    match item:
        case str():
            return "user", item
        case {"role": str(role), "content": str(text)} | {"from": str(role), "value": str(text)}:
            role = role.strip().lower()
            role = _ROLES.get(role, role)
            if role in ("system", "user", "assistant"):
                return role, text
    raise row.error(
        "each turn must be text, or have a `role` (system, user or assistant) and text `content`."
    )
