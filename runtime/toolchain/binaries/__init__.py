"""What a build produces, the disk cache that keeps it, and counts of cache hits."""
