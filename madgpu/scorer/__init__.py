"""The processes that score single rows for all the connections of a host."""
