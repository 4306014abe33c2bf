"""Tests of the replay schedule and the load drivers."""
