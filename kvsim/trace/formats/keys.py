"""Every key that some format reads. The scanner keeps nothing under any other."""

ID_KEYS = ("hash_ids", "input_sequence_hashes", "block_tokens")

# fmt: off
KEYS = (
    "",
    *ID_KEYS,
    # WEKA
    "id", "block_size", "hash_id_scope", "tool_tokens", "system_tokens", "requests", "type", "t", "in", "out",
    "api_time", "think_time", "model", "agent_id", "duration_ms",
    # Mooncake and its dialects
    "timestamp", "input_length", "output_length", "session_id", "delay", "chat_id", "parent_chat_id",
    # Dynamo
    "event", "event_type", "event_time_unix_ms", "agent_context", "parent_session_id", "program_id",
    "parent_program_id", "request", "request_received_ms", "total_time_ms", "input_tokens", "output_tokens",
    "replay", "trace_block_size",
    # Claude Code
    "sessionId", "agentId", "isSidechain", "message", "usage", "cache_creation_input_tokens",
    "cache_read_input_tokens",
    # Codex
    "payload", "forked_from_id", "info", "last_token_usage", "total_token_usage", "cached_input_tokens",
    # aiperf's result logs, which are refused by name
    "metadata", "x_request_id",
)
# fmt: on
KEY_CODES = {key: code for code, key in enumerate(KEYS) if key}
