"""Trace a block that a graph repeats, such as a layer, once, and stamp out the rest."""
