"""predict_class and its kin: runs in whichever database process evaluates the expression."""
