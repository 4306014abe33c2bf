"""Lanes that play sessions: the `agentx` driver and, under other `Rules`, the `sessions` driver.

In a closed loop a lane takes a new session when its last ends. At a rate, each new session takes a vacant lane.
"""
