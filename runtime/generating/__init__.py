"""`generate`, for a program that `fuser.export_generator` made. Tokens need only NumPy.

`instance.py` is what the user holds. `requests.py` checks all of a call's arguments before `decoding.py` runs it.
"""
