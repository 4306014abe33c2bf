"""The closed loop of the AgentX harness: a fixed number of lanes, each playing one session tree at a time."""
