"""Bands: runs of neighbouring layers, each with KV pages of its own.

Steering at layer L first changes the keys and values of layer L + 1. So a band's pages depend
only on the tokens and on the steering beneath its top layer, and siblings can hold them once.
"""

import hashlib
import math
from collections.abc import Collection

from steerline_server.engine.order import Order, Phase

FEWEST, BEST, MOST = 5, 8, 13  # bands. More share more, and each costs a block table a step


def band_size(layers_of_each_kind: Collection[int]) -> int:
    """A band has one kind of attention. A kind's last band is padded, which wastes memory."""
    depth = sum(layers_of_each_kind)

    def cost(size: int) -> tuple[int, int, int]:
        bands = sum(math.ceil(count / size) for count in layers_of_each_kind)
        return bands * size, abs(bands - BEST), bands

    largest = min(math.ceil(depth / FEWEST), *layers_of_each_kind)
    return min(range(min(math.ceil(depth / MOST), largest), largest + 1), key=cost)


def beneath(order: Order, top: float, width: int, prompt_length: int) -> tuple[bytes, int]:
    """A digest of the steering that shapes a band's prompt KV, and how many tokens it holds for.

    That is none if the band lies above all of it: no sibling has such pages, and the prefix cache
    finds them for a repeat.
    """
    if order.prompt.edits and order.prompt.edits[-1].layer < top:
        return b"", 0
    prompt, generation = (_digest(order, p, top, width) for p in (order.prompt, order.generation))
    whole = prompt == generation
    return prompt, prompt_length if whole else order.first_generation_position(prompt_length)


def _digest(order: Order, phase: Phase, top: float, width: int) -> bytes:
    """By content, since the rows' numbers differ from order to order."""
    digest, size = hashlib.sha256(), 4 * width
    for edit in (edit for edit in phase.edits if edit.layer < top):
        parts = [(p.row, (p.keep, p.low, p.high)) for p in edit.projections]
        for row, role in [*parts, (edit.add, "add")]:
            if row is not None:
                digest.update(repr((edit.layer, role)).encode())
                digest.update(order.rows[row * size : (row + 1) * size])
    return digest.digest()
