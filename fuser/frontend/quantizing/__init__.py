"""`fuser.quantize`. It is plain PyTorch, and the compiler knows nothing of it."""
