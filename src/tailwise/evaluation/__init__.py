"""Metrics, calibration, class priors, prediction sets and diagnostics."""
