#!/bin/sh
# The image's install step: add Steerline, from the folder $1, to the Python that has vLLM.
set -eu
UV_PYTHON=$(command -v python3)
export UV_PYTHON

# What vLLM was released with stays at its version, but for the Anthropic client, where we may
# need a newer one than vLLM does.
uv pip list --format freeze --exclude anthropic |
    uv pip install --no-cache --compile-bytecode --constraint - "$1"
