"""Checks on what users pass: options, architectures, compile parameters. Standard library only."""
