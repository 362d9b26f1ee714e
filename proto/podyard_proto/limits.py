"""Every size that the bus and its users must keep to."""

KIB = 1024
MIB = 1024 * KIB

#: NATS allows 1 MiB with headers, and closes a connection that goes over it.
MESSAGE_BYTES = 1000 * KIB
#: A heartbeat or a desired state. These grow with a host's jobs, and so may be sent in pieces.
PIECED_MESSAGE_BYTES = 32 * MIB
SUBJECT_CHARS = 512
#: A request, unless it is a chunk of a bundle.
REQUEST_BYTES = 128 * KIB
#: One record of a service's log. A larger turn takes several.
RECORD_BYTES = 768 * KIB
CHUNK_BYTES = 512 * KIB
BUNDLE_BYTES = 100 * MIB
BUNDLE_UNPACKED_BYTES = 500 * MIB
BUNDLE_FILES = 50_000
LOG_LINE_BYTES = 16 * KIB
#: What one job may print on one host: so much at once, and from then on so much a second.
LOG_BURST_BYTES = 16 * MIB
LOG_BYTES_PER_S = 256 * KIB
REASON_CHARS = 8000
WARNING_CHARS = 2000
#: The metrics in a status, a heartbeat or an event: how many, and the size of all their names.
METRICS = 500
METRIC_NAMES_BYTES = 64 * KIB
#: Tables and lists within each other, in a job's `params`.
PARAMS_DEPTH = 100
#: One report from a job's process to its executor.
CHILD_MESSAGE_BYTES = 16 * MIB
REQUEST_ID_SECONDS = 30 * 24 * 3600.0
#: What one host keeps of a job's outputs, the size of their list, and how long copying may take.
OUTPUT_FILES = 10_000
OUTPUT_LIST_BYTES = 64 * MIB
KEEPING_S = 3600.0
#: The outputs that a status lists: how many, and the length of all their paths.
LISTED_OUTPUTS = 50
LISTED_OUTPUT_CHARS = 4000
#: The part of a file for which one checksum may be asked.
SUMMED_BYTES = 8 * MIB
