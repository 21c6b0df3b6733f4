"""One module for each family of SQL functions."""
