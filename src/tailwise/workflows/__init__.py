"""A whole training run, from DATA and flags to a scored `Classifier`."""
