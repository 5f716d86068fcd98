"""Near-duplicate detection: altered copies of an image, and further shots of one object."""

from tailwise.data.duplicates.index import DuplicateIndex, find_duplicate_groups

__all__ = ["DuplicateIndex", "find_duplicate_groups"]
