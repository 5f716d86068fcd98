"""Experiments of many runs: comparisons, searches and the shift study."""
