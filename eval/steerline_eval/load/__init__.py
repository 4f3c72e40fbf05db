"""The load tester: `summarise(await send(target, requests))`. See docs/load-testing.md."""

from steerline_eval.load.metrics import summarise
from steerline_eval.load.stream import Outcome, Request, Target
from steerline_eval.load.traffic import Run, send

__all__ = ["Outcome", "Request", "Run", "Target", "send", "summarise"]
