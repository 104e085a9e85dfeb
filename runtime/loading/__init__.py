"""What `fuser.export` and `fuser.load` return. It needs only NumPy, and reaches PyTorch through `optional_torch`.

`instance.py` is what the user holds, and `dispatch.py` sends each call to the executor in C (`library.py`) or to the
one in Python. Either can be given arrays (`array_calls.py`) or tensors (`tensor_calls.py`).
"""
