"""Computes metrics in float64, from the same predictions that predict would store."""
