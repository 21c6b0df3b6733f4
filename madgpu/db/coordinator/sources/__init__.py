"""The tables and views that rows come from."""
