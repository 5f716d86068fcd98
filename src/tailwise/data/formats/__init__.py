"""Opens image files and arrays without losing bit depth or channels."""
