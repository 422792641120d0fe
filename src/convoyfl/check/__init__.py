"""`convoy envoy check`: tries all that a site needs, and says what to fix.

`site` has the checks. `worker` starts a worker for one of them, and `trial` is the process in which
another loads the private attributes.
"""
