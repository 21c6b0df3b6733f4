"""What the coordinator decides: sources, workers, training and the model store."""
