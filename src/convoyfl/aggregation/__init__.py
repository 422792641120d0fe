"""Combining the sites' values into one.

`trees` lines up the models' arrays, `means` and `sums` do the arithmetic, and `blame` names the
site behind a fault. `narrow` reads bfloat16 and its like. `averaging` puts them together
as `fedavg`.
"""
