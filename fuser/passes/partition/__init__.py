"""From one graph that computes results and gradients together to a forward graph and a backward graph."""
