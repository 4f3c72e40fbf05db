"""The `vectors` and `directions` commands."""
