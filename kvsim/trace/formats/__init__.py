"""The trace formats, one module each. base.py has their contract.

block_size.py, agent_logs.py, fields.py and token_ids.py hold steps that several share. CSV is told by its header
and not by its records, so it is not among `FORMATS`.
"""

from kvsim.trace.formats.bailian import BAILIAN
from kvsim.trace.formats.base import Format
from kvsim.trace.formats.claude_code import CLAUDE_CODE
from kvsim.trace.formats.codex import CODEX
from kvsim.trace.formats.dynamo import DYNAMO
from kvsim.trace.formats.mooncake import MOONCAKE
from kvsim.trace.formats.opentelemetry import OPENTELEMETRY
from kvsim.trace.formats.tracelab import TRACELAB
from kvsim.trace.formats.weka import WEKA

FORMATS: dict[str, Format] = {
    each.name: each for each in (WEKA, DYNAMO, CLAUDE_CODE, CODEX, OPENTELEMETRY, TRACELAB, BAILIAN, MOONCAKE)
}
"""A record counts for the first that recognises it."""
