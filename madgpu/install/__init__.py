"""Puts the extension into a server."""
