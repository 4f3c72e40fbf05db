"""The steering server: routes in `api`, code that runs inside vLLM in `engine`."""
