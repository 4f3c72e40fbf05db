"""What runs inside vLLM. The line that changes the residual stream is in `hook`."""
