"""A KV-cache offload simulator and replay engine for agentic traces."""
