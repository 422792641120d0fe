"""How nodes reach the Director: certificates, gRPC calls and transfers."""

import os

# Read when gRPC loads. We explain its errors ourselves, and no forked child of ours uses it.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
