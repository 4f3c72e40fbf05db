"""The only part of the engine that knows vLLM: its worker, runners, scheduler and settings."""
