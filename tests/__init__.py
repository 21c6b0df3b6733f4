"""A regular package, or the `tests` that some dependency installs would hide it."""
