"""The operators' port of the Director and the Envoys: metrics, health and readiness."""
