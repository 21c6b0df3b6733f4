"""Everything that needs Keras or one of its backends."""
