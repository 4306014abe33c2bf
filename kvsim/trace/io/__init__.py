"""From files, archives and tables to batches of values that a format reads."""
