"""Model files to and from networks, and tables of data."""
