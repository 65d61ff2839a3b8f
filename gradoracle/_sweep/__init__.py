"""Many cases on many workers."""
