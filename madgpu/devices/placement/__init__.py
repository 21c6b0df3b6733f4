"""Pure functions that decide which device a segment gets, whose turn it is, and where rows go."""
