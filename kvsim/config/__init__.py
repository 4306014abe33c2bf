"""The tables of a scenario, as plain records. docs/scenarios.md says what each key means."""
