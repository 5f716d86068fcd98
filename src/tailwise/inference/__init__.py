"""Prediction in NumPy, over a backend that runs the network."""
