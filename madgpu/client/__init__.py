"""The Python client, which reaches the server only through SQL."""
