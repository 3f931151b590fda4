"""Limits that are part of the wire. docs/guarantees.md states them for users."""

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

# NATS allows 1 MiB with headers, and closes the connection of a client that overshoots.
MESSAGE_BYTES = 1000 * KIB
# A job less its inputs travels in every lease.
SPEC_BYTES = 256 * KIB
NESTING = 64
ITEMS = 10**12
ARRAY_RANGES = 10_000
INPUT_BYTES = 512 * KIB
INPUT_CHUNKS = 20_000
# A value from a function or a resident program. A command's output is limited by its job's quota alone.
VALUE_BYTES = 32 * MIB
STDIN_BYTES = GIB
# A job document, a fleet file or a configuration file.
FILE_BYTES = 64 * MIB
CODE_FILES = 1000
# The distinct files and folders that a job's items have of their own. One journal record names them all.
OWN_FILES = 10_000
# The list of which item has which.
OWN_FILES_BYTES = 8 * MIB
LATER_STAGES = 1000
BATCH = 100_000
GANG = 1024
REPLICAS = 10_000
DEPENDENCIES = 10_000
NAME_LENGTH = 200
PAGE_ROWS = 200
