"""How a table's columns become a model's inputs and targets."""
