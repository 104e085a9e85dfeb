"""LSTM, GRU and RNN layers, traced once for every length.

Only the product with the hidden state is in a layer's loop. The inputs' products, and those for the weights'
gradients, are done for all steps at once.
"""

from fuser.aten.recurrent.cells import CELLS
from fuser.aten.recurrent.layers import as_one_kernel, traced_as_loops
from fuser.aten.recurrent.loops import RECUR

__all__ = ["CELLS", "RECUR", "as_one_kernel", "traced_as_loops"]
