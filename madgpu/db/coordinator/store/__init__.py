"""Reads and writes the tables in which models are stored."""
