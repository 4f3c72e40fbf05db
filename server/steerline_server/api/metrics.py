"""Steering's counters, served beside vLLM's at /metrics. No label holds a vector ID."""

from prometheus_client import Counter


class Metrics:
    def __init__(self) -> None:
        self.requests = Counter("steerline:steered_requests", "Steered requests and cells run.")
        self.tokens = Counter("steerline:steered_tokens", "Tokens of steered requests.", ["kind"])
        self.rows_saved = Counter(
            "steerline:trunk_rows_saved", "Token rows times blocks that the shared trunk skipped."
        )
        self.refusals = Counter("steerline:refusals", "Requests refused.", ["status"])
        self.prompt_tokens = self.tokens.labels("prompt")
        self.generated_tokens = self.tokens.labels("generation")
