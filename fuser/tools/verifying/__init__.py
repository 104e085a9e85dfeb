"""`fuser.verify`: run each group beside its unfused ops, and tell rounding from a fault."""
