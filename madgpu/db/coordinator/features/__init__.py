"""Turns a source's columns into a Keras model's features and labels."""
