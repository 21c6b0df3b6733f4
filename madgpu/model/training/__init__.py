"""The options of training, and what a model takes from its training rows."""
