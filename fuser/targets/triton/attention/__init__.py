"""A GPU's schedule for attention kernels, which `fuser.kernel.attention.walk` describes."""
