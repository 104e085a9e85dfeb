"""Matrix products on a CPU: loops around the microkernels of `fuser.targets.c.microkernels`."""
