"""Checks Keras architectures against allow-lists."""
