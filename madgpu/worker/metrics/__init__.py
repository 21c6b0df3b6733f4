"""Metrics, in float64, from the very predictions that predict would store."""
