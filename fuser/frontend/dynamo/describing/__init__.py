"""Describe Dynamo's graphs, and what they hold, as plain values. Equal text means that two compute alike.

Only what is known to be plain is described. A custom op, for one, can change its formulas under the same name.
"""
