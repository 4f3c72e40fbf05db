"""A server's `sitecustomize`: run the self-check once under each fault, and save its verdicts."""

import json
import os
from pathlib import Path

from steerline.errors import SteerlineError
from steerline_server.api import selfcheck
from steerline_server.engine import hook, step

FOLDER = Path(os.environ["FAULTS_FOLDER"])
LAYER = 2  # neither the first nor the last
FAULTS = [
    "none",
    "no hook",
    "a tenth too weak",
    "no clamp",
    "no gate",
    "no read-out",
    "only in decoding",
    "only when shared",
    "returns its input",
    "partial sums",
    "offloading",  # last, since it lasts
]
steer, attach, check, take = hook.Tables.edit, hook.attach, selfcheck.check, step._take


def fault():
    path = FOLDER / "fault"
    return path.read_text() if path.exists() else "none"


def faulty_steer(self, output, column, lanes, projections):
    steered = steer(self, output, column, lanes, 0 if fault() == "no clamp" else projections)
    gain = {
        "no hook": 0,
        "a tenth too weak": 0.9 if column == LAYER else 1,
        "only in decoding": int(len(lanes) != len(lanes.unique())),
    }.get(fault(), 1)
    return output[0] + gain * (steered[0] - output[0]), output[1]


def unless(name, method):
    """The table of read-outs is cleared, or it would hold the run before's right answers."""
    return lambda tables, *rest: tables.reads.zero_() if fault() == name else method(tables, *rest)


def faulty_take(nest, index, tokens):
    return take(nest, index.roll(1) if fault() == "only when shared" else index, tokens)


def faulty_block(block, layer):
    forward = block.forward

    def changed(positions, delta, residual):
        """The model's answers stay as they were; only what blocks hand on is different."""
        now = fault()
        if layer == LAYER + 1 and now == "returns its input":  # as Command-R's block does
            delta, residual = 0 * delta, delta.clone()
        if layer == LAYER + 1 and now == "partial sums":  # as an all-reduce of two ranks does
            delta = 2 * delta
        if layer == LAYER and now == "offloading":  # as vLLM's offloaders do
            block.forward = changed
        delta, output = forward(positions, delta, residual)
        if layer == LAYER and now == "returns its input":
            return delta + output, output
        return delta / 2 if layer == LAYER and now == "partial sums" else delta, output

    block.forward = changed


def faulty_attach(blocks, *arguments):
    for layer, block in blocks.items():
        faulty_block(block, layer)
    attach(blocks, *arguments)


async def check_each(*arguments):
    verdicts = {}
    for name in FAULTS:
        (FOLDER / "fault").write_text(name)
        try:
            await check(*arguments)
            verdicts[name] = None
        except SteerlineError as error:
            verdicts[name] = str(error)
    (FOLDER / "verdicts.json").write_text(json.dumps(verdicts))
    return await check(*arguments)


hook.Tables.edit, hook.attach, step._take = faulty_steer, faulty_attach, faulty_take
hook.Tables.fire = unless("no gate", hook.Tables.fire)
hook.Tables.read = unless("no read-out", hook.Tables.read)
selfcheck.check = check_each
