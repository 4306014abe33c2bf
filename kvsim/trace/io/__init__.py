"""From files, archives and tables to batches of JSON tokens. It knows no trace format."""
