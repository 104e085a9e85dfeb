"""`fuser.explain`: what fused, what did not, and why."""
