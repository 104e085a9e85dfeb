"""What a running program calls besides its kernels: checks, allocation, stacks and PyTorch's ops."""
