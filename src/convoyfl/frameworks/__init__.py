"""One adapter for each library: how its values are sent, copied, walked, averaged and restored.

To add a library, write one module here that ends in `ADAPTER = YourAdapter()`, and give it a line
in `codec/libraries.py`. `codec/adapter.py` lists all that an adapter can say. `scipy.py` is a small
example, and `torch/` uses nearly everything. `common.py` has what several of them need.

Nothing imports these modules but the registry. It does so once the library has been imported, but
also when a state from another node names the library, or when the user has a module of the same
name. So import the library inside the functions that need it, unless a state may import it anyway.
"""
