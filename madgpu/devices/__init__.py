"""Gives GPUs to work of any kind. Nothing here knows what that work computes."""
