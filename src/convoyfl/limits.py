"""Every size limit in one place. `docs/reference.md` states them to users."""

KIB = 1 << 10
MIB = 1 << 20

SOURCE_BYTES = 16 * MIB
MESSAGE_BYTES = 64 * MIB
UPLOAD_WINDOW_BYTES = 16 * MIB
ERROR_CHARS = 32_000
NAME_BYTES = 64
NESTING = 200
BLOB_BYTES = 1 << 40
SKELETON_BYTES = 2048 * MIB
METRICS_PER_TASK = 100_000

OUTPUT_BYTES_PER_SECOND = 256 * KIB
OUTPUT_BURST_BYTES = 4 * MIB
# What the Director keeps of a run's output, and as much again of its notices.
OUTPUT_FIRST_BYTES = 2 * MIB
OUTPUT_LATEST_BYTES = 6 * MIB

# How often a Director or Envoy may restart under one step or task before that counts as its crash.
RESTARTS = 100
