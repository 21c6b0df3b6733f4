"""Describes models, and checks the options, architectures and compile parameters that users pass.

Importing this package needs only the standard library.
"""
