"""Files and in-memory data, read as typed columns and copied into a table."""
