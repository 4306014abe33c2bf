"""From recorded sessions to what the AgentX harness plays: streams, their links, and their prompts."""
