"""Errors, progress reporting, atomic writes and the cache."""
