"""Records for the readers' tests."""

import json

JSONL_EXAMPLES = ["weka", "mooncake", "aiperf-sessions", "bailian", "dynamo", "kvcache-simulator"]
JSONL_EXAMPLES += ["aiperf-increments", "codex", "token-ids", "opentelemetry", "tracelab"]


def records_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def call(t, ids, **more):
    return {"t": t, "in": 64 * len(ids), "out": 5, "hash_ids": ids, **more}


def group(t, *requests, **more):
    return {"t": t, "type": "subagent", "agent_id": "a", "requests": list(requests), **more}


def session(*requests, **more):
    return {"id": "s", "block_size": 64, "requests": list(requests), **more}


def row(tokens=128, ids=(1, 2), **more):
    return {"timestamp": 0, "input_length": tokens, "output_length": 5, "hash_ids": list(ids), **more}


def notes(trace):
    return "\n".join(trace._origin.notes)
