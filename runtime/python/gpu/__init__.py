"""What the executor needs for asynchronous work: streams, CUDA graphs, counters and autotuning."""
