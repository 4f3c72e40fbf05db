"""Choice scoring: the fewest engine requests that give each choice's log-probability."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Branch:
    """One engine request: the prompt, then `tail`. It serves every choice that it starts with."""

    tail: list[int]
    scores: tuple[tuple[int, int], ...]  # (position, next token), by rising position
    choices: list[int]  # the choice that each score counts towards


def branches(prompt_length: int, choices: Sequence[list[int]]) -> list[Branch]:
    """A choice's last token is never fed in, so all one-token choices share any branch."""
    found: list[tuple[list[int], list[tuple[int, int, int]]]] = []
    for choice, tokens in sorted(enumerate(choices), key=lambda pair: -len(pair[1])):
        fed = tokens[:-1]
        scores = next((scores for tail, scores in found if tail[: len(fed)] == fed), None)
        if scores is None:
            found.append((fed, scores := []))
        scores += [(prompt_length - 1 + i, token, choice) for i, token in enumerate(tokens)]
        scores.sort()
    return [
        Branch(tail, tuple(s[:2] for s in scores), [s[2] for s in scores]) for tail, scores in found
    ]


def totals(branches: Sequence[Branch], readouts: Sequence[np.ndarray]) -> list[float]:
    choices = [choice for branch in branches for choice in branch.choices]
    return np.bincount(choices, np.concatenate(readouts)).tolist()
