"""Triton kernels, each behind a function that allocates its result and launches it.

Tiles and the order of every sum follow from the weights' shapes, never from the batch, and the
number of rows is a plain argument. So one compiled kernel serves every batch, and a row's bits
do not depend on its neighbours.

A matrix is `[row, column]`, and may be a range of a wider one's columns. *Terms* are a float32
`[term, row, column]` that stands for their sum, which the next `add` takes in order.
"""
