"""Products whose weights `fuser.passes.strips` has laid out for the microkernel."""
