"""The residual hook: plain tensor operations on tables at fixed addresses.

The tables are rewritten between steps, so one compiled graph, or one CUDA graph, serves every
mix of steerings. Each token has a lane: a request's prompt phase, its generation phase, or
lane 0, which changes nothing.
"""

from collections.abc import Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from steerline_server.engine.order import Layout

# A block returns the stream itself, or (delta, residual), whose sum is the stream.
BlockOutput = Tensor | tuple[Tensor, ...]


def parts_of(output: BlockOutput) -> tuple[Tensor, Tensor | None]:
    """The delta and the residual, or the stream and None."""
    parts = output if isinstance(output, tuple) else (output,)
    return parts[0], parts[1] if len(parts) > 1 else None


def stream_of(output: BlockOutput) -> Tensor:
    """A float32 copy of the stream, [tokens, d]."""
    delta, residual = parts_of(output)
    stream = delta.to(torch.float32, copy=True)
    if residual is not None:
        stream += residual
    return stream.flatten(0, -2)


class Tables(nn.Module):
    rows: Tensor  # [1 + slots × rows per slot, d]; row 0 is zero
    index: Tensor  # [lanes, layers, 1 + projections] into rows: the add, then each unit
    limits: Tensor  # [lanes, layers, projections, 3]: keep, low, high
    lanes: Tensor  # [tokens]

    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__()
        self.projections = layout.projections
        self.detour: Any = None  # runs the blocks of an uncompiled step; see step.py
        self.inline = True  # else compiled code calls out to `steer`; see cpu_hook.py
        cells = (1 + 2 * layout.slots, len(layout.layers))
        for name, shape, dtype in [
            ("rows", (1 + layout.slots * layout.rows, layout.width), torch.float32),
            ("index", (*cells, 1 + layout.projections), torch.int32),
            ("limits", (*cells, layout.projections, 3), torch.float32),
            ("lanes", (layout.tokens + 1,), torch.int32),  # a spare keeps slices of it dynamic
        ]:
            table = torch.zeros(shape, dtype=dtype, device=device)
            self.register_buffer(name, table, persistent=False)

    def steer(
        self, output: BlockOutput, column: Tensor, lanes: Tensor, projections: int
    ) -> BlockOutput:
        """Apply each token's edit at the layer that has this column of the tables."""
        index = self.index[lanes, column]  # [tokens, 1 + projections]
        change = self.rows[index[:, 0]]  # [tokens, d]: the sum of alpha·v
        if projections:
            stream = stream_of(output)
        for p in range(projections):
            unit = self.rows[index[:, 1 + p]]
            keep, low, high = self.limits[lanes, column, p].unbind(-1)
            along = (stream * unit).sum(-1)
            shift = (torch.clamp(keep * along, low, high) - along)[:, None] * unit
            stream, change = stream + shift, change + shift
        if isinstance(output, tuple):
            return ((output[0] + change).to(output[0].dtype), *output[1:])
        return (output + change).to(output.dtype)


def attach(blocks: Mapping[int, Any], layout: Layout, tables: Tables) -> None:
    """Steer each block's output. Parameters keep their names, so weights still load."""
    for layer, block in blocks.items():
        block.steering_tables = tables
        block.steering_layer = layer
        # A tensor and not a number, so that alike blocks trace alike and are compiled once.
        column = None
        if layer in layout.layers:
            column = torch.tensor([layout.layers.index(layer)], device=tables.rows.device)
        block.register_buffer("steering_column", column, persistent=False)
        block.unsteered_forward = block.forward
        block.forward = MethodType(_steered_forward, block)


def _steered_forward(block: Any, *args: Any, **kwargs: Any) -> BlockOutput:
    tables = block.steering_tables
    if tables.detour is not None:
        return tables.detour(block, args, kwargs)
    output = block.unsteered_forward(*args, **kwargs)
    if block.steering_column is None:
        return output
    delta, residual = parts_of(output)
    if tables.inline:
        lanes = tables.lanes[: delta.shape[-2]]
        return tables.steer(output, block.steering_column, lanes, tables.projections)
    torch.ops.steerline.steer(delta, residual, block.steering_layer)
    return output
