"""The search behind `kvsim plan`."""
