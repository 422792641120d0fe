"""Timings through the public API. `docs/performance.md` gives the method and the figures."""
