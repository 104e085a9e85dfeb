"""The executor in C: a target's plans, printed as C and linked with its kernels into one shared library.

Nothing here imports PyTorch. docs/internals/native.md describes it, and `include/fuser.h` is its interface.
"""
