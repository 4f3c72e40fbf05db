"""Steerings and skips that several of these tests use."""

import pytest


def add(name, alpha, positions="all", **fields):
    return {"vector_id": name, "alpha": alpha, "positions": positions, **fields}


def ops(scale, positions):
    return [
        add("a", 0.4, positions),
        {"vector_id": "a", "op": "ablate", "alpha": 3, "positions": positions},
        {"vector_id": "b", "op": "clamp", "min": 0.3 * scale, "max": scale, "positions": positions},
    ]


def one_engine(bench):
    if "-dp" in bench.stack.flags:
        pytest.skip("which engine's cache a request meets is vLLM's choice")
