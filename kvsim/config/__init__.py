"""The tables of a scenario, and one resolved point of it, as plain records."""
