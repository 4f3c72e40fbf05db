"""Vectors: their file, their arithmetic and their extraction. NumPy only."""
