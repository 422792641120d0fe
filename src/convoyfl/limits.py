"""Every size limit in one place. `docs/reference.md` states them to users."""

KIB = 1 << 10
MIB = 1 << 20

SOURCE_BYTES = 16 * MIB  # a flow's source, and the globals that travel with it
MESSAGE_BYTES = 64 * MIB  # one control message; a state's large arrays travel apart
UPLOAD_WINDOW_BYTES = 16 * MIB  # sent, but not yet written by the Director
ERROR_CHARS = 32_000
NAME_BYTES = 64  # a site's or user's name; a certificate's common name holds no more
NESTING = 200  # levels, in a state that travels
BLOB_BYTES = 1 << 40  # one array, tensor or byte string
SKELETON_BYTES = 2048 * MIB  # a state's parts outside its arrays
METRICS_PER_TASK = 100_000
METRIC_NAME_CHARS = 200

# What one worker may print: so much each second, after a first burst.
OUTPUT_BYTES_PER_SECOND = 256 * KIB
OUTPUT_BURST_BYTES = 4 * MIB
# What the Director keeps of a run's output, and as much again of its notices.
OUTPUT_FIRST_BYTES = 2 * MIB
OUTPUT_LATEST_BYTES = 6 * MIB

# How often a Director or Envoy may restart under one step or task before that counts as its crash.
RESTARTS = 100
