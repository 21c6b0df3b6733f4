"""predict_class and the other row functions. They run in whichever process evaluates them."""
