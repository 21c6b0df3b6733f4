"""Applies a stored model, Keras's or a pretrained one, to a source."""
