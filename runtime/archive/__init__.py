"""The file that holds a program built ahead of time. docs/format.md is its format. Nothing here imports PyTorch."""
