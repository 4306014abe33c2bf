"""A streaming JSON scanner. It checks every byte, and keeps only the values of the keys that it is given."""
