"""Top-p on a CPU. PyTorch sorts every row with its indices, which takes longer than a small model.

The cut-off needs only the sorted values, and NumPy sorts those with vector instructions.
"""

import numpy as np
from torch import Tensor


def keep_top(logits: Tensor, k: Tensor | None, p: Tensor) -> Tensor:
    """Mask in place as vLLM does. logits: [requests, vocabulary], float32."""
    counts = [logits.shape[1]] * len(logits) if k is None else k.tolist()
    for row, count, share in zip(logits.numpy(), counts, p.tolist(), strict=True):
        if share == 1 and count == len(row):
            continue
        rising = np.sort(row)
        outside = np.searchsorted(rising, rising[-count])  # those tied with the k-th stay
        mass = np.exp(rising[outside:] - rising[-1]).cumsum(dtype=np.float64)
        dropped = outside + np.searchsorted(mass[:-1], (1 - share) * mass[-1], "right")
        lowest = rising[dropped]
        tied = np.flatnonzero(row == lowest)[: dropped - np.searchsorted(rising, lowest)]
        np.putmask(row, row < lowest, -np.inf)
        row[tied] = -np.inf
    return logits
