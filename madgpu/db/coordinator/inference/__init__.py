"""Applies a stored Keras model to a source."""
