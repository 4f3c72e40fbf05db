"""What a sweep's siblings have in common: rows within a step, and KV pages between steps."""
