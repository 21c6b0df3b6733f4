"""Checks optimizers, losses and metrics against allow-lists."""
