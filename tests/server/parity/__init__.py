"""Real servers against Transformers, in float32, on every stack that we support."""
