"""A worker's rows."""
