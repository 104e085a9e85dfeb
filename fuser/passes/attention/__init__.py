"""Run attention without writing its scores to memory, however it is spelled.

The **scores** are a product's result, such as `q @ k.mT`, with all that is computed from it element by element. They
leave through **exits**: sums and maxima along one side, and second products. A kernel can compute a tile of scores,
feed it to some exits, and forget it. Backward is no special case, since its gradients are exits of the same scores.

    derive      finds the scores, before the graph is split into forward and backward, and marks their products
    shifts      first drops a gradient that is certainly 0, and
    sinks       takes an extra column back out of the scores
    biases      turns the gradient of a bias into sums and scatters that a walk can make
    reductions  serves a product whose result is only reduced
    softmax     rewrites the exits so that they need the scores fewer times
    outline     after the split, makes an `attention` op of each set of exits that one walk over the scores can serve
"""
