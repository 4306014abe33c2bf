"""Tests of the replay plan and the load drivers."""
