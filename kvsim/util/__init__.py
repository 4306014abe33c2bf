"""What any layer may use: errors, units, files, limits and number formats."""
