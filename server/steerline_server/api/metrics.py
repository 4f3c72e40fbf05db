"""Steering's counters, served beside vLLM's at /metrics. No label holds a vector ID."""

from prometheus_client import Counter

_ENGINE = {  # what the scheduler counts
    "trunk_rows_saved": "Token rows times blocks that the shared trunk skipped.",
    "trunk_pages_saved": "KV pages that a request borrowed from a running sibling.",
    "preempted_tokens": "Tokens whose KV a preempted request gave up.",
}


class Metrics:
    def __init__(self) -> None:
        self.requests = Counter("steerline:steered_requests", "Steered requests and cells run.")
        self.tokens = Counter("steerline:steered_tokens", "Tokens of steered requests.", ["kind"])
        self.engine = {name: Counter(f"steerline:{name}", text) for name, text in _ENGINE.items()}
        self.refusals = Counter("steerline:refusals", "Requests refused.", ["status"])
        self.prompt_tokens = self.tokens.labels("prompt")
        self.generated_tokens = self.tokens.labels("generation")
