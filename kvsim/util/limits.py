"""The largest inputs that kvsim takes. Each is well above real use; docs/reference/limits.md lists them."""

MAX_RECORD_BYTES = 512 * 2**20
"""One line or JSON record of a trace, with the white space before it."""
MAX_RECORD_VALUES = 50_000_000
"""Fields and runs of consecutive ids that kvsim keeps from one record."""
MAX_NESTING = 200
"""Levels of lists and objects."""
MAX_ARCHIVE_NESTING = 4
"""Layers of compression and archives around a trace file."""
MAX_DECOMPRESSED_BYTES = 16 * 2**30
"""What one compressed file or archive may unpack to, over all its members."""
MAX_COMPRESSION_RATIO = 4_000
"""Of a trace's files together, once they have unpacked to `UNCHECKED_RATIO_BYTES`."""
UNCHECKED_RATIO_BYTES = 2 * 2**30
MAX_BUFFERED_BYTES = 2**30
"""A zip or Parquet file inside another packed file, or in a pipe, which has to be held in memory."""
MAX_ARCHIVE_MEMBERS = 100_000
MAX_TRACE_REQUESTS = 20_000_000
MAX_TRACE_RUNS = 2**25
"""Distinct runs of consecutive ids in a trace. With hashes for ids, that is its distinct blocks."""
MAX_SKIPPED_RECORDS = 100_000
MAX_SESSION_CONTEXTS = 20_000
"""Requests of one session or subagent that extend no earlier one. Splitting costs their square."""
MAX_BARRIERS = 50_000_000
"""Waits between the streams of all sessions in a closed loop."""
MAX_REQUEST_TOKENS = 100_000_000
MAX_TRACE_SPAN_S = 10 * 365 * 86_400

MAX_TEXT_BYTES = 16 * 2**20
"""A file that is read whole: a scenario, a recipe, a model config or a table of measurements."""
MAX_YAML_ALIASES = 1_000
MAX_YAML_NODES = 1_000_000
"""Values in a YAML document once its aliases are expanded."""
MAX_RECIPE_VARIANTS = 1_000
MAX_COMMAND_CHARACTERS = 2**17
"""A file of command lines, and one command once its variables are filled in."""
MAX_UNROLLED_CHARACTERS = 2**21
"""All commands of a source, with its loops, functions and other scripts followed."""

MAX_EXTENDS_DEPTH = 32
"""Scenario files that extend each other."""
MAX_LAYERS = 4_096
MAX_EXPERTS = 16_384
MAX_CACHE_GROUPS = 256
MAX_RANKS = 4_096
"""Workers x DP ranks, in one role."""

MAX_CONCURRENCY = 100_000
MAX_RATE = 100_000
"""Arrivals in a second."""
MAX_DURATION_S = 7 * 86_400
MAX_SESSION_HOURS = 200_000
"""Concurrency times duration in a closed loop."""
MAX_RUN_REQUESTS = 20_000_000
"""Sent in one run, which keeps a row for each."""
MAX_REQUESTS_IN_FLIGHT = 1_000_000
"""Under P/D, a request counts once for each role that holds it."""
MAX_GRID_POINTS = 10_000
MAX_SEEDS = 100
