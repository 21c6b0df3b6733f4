"""What the coordinator and a Keras worker say to each other. Database processes import these."""
