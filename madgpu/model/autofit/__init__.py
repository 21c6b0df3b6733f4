"""autofit's choices: how to read each column, the task, and how to train."""
