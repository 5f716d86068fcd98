"""Finds, from the training images, the classes whose label an augmentation would change."""
