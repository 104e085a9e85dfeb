"""Attention on a CPU: a tile of scores is computed, used and forgotten while it is in the cache.

schedule    chooses the tiles and the tasks, and has the outline of the nest
writer      writes that nest, from the parts below
skips       finds which tiles a task can leave out
products    multiplies: operands into a tile of scores, and a tile of weights into the sums
weighing    turns scores into weights
staging     lays out masks and biases for that
effects     does the checks, stores and scatters inside the walk
totals      holds each row's maximum and sums
closing     does the closing effects on those
tiles       is the scratch memory through which those parts pass values
"""
