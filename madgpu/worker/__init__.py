"""The worker process: the only code that imports Keras."""
