"""Load drivers: what is sent, and when."""
