"""Finished programs, kept on disk, so that a later process runs neither AOTAutograd nor any pass."""
