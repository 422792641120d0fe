"""The dashboard and the run reports, which are the same view of a run's history.

feed (asks the Director) -> history (sums it up) -> timeline, charts (lay it out) -> pages
"""
