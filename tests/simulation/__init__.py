"""The real Director and Envoy cores, with a simulated clock, network, disk and workers."""
