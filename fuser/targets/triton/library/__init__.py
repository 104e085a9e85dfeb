"""The bucket of a GPU kernel in which the library does its products, since at those sizes the library is faster."""
