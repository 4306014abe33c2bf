"""From recorded sessions to what the AgentX harness plays: streams, their spawns, joins and barriers, and prompts."""
