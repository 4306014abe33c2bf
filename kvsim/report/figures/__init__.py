"""One module for each figure, and what they share. Only these modules import matplotlib."""
