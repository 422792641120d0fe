"""How sites and users reach the Director.

| module                      | job                                                     |
| --------------------------- | ------------------------------------------------------- |
| `identity`, `certificates`  | who a member is, and the authority that says so         |
| `invitation`, `enrolment`   | reading an invitation, and turning it into an identity  |
| `proxy`, `dialling`         | choosing the way to the Director, and taking it         |
| `calls`, `connection`       | the Director's calls, and making them                   |
| `transfer`                  | blob files in chunks                                    |
| `diagnosis`, `listening`    | saying why a port cannot be reached, or cannot be opened |
"""

import os

# Read when gRPC loads. We explain its errors ourselves, and no forked child of ours uses it.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
