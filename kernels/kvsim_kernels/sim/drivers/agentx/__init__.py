"""Lanes that play sessions in a closed loop: the `agentx` driver and, under other `Rules`, the `sessions` driver."""
