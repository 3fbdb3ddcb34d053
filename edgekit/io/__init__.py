"""File formats and file system operations."""
