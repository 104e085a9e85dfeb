"""The private PyTorch names that compiling uses. Everything here works on torch 2.11 to 2.14."""
