"""The file that holds a program built ahead of time. Nothing here imports PyTorch.

docs/internals/file-format.md specifies the format.
"""
