"""Turns recipes and command lines into scenarios: file -> Launch -> Translation -> Point -> scenario."""
