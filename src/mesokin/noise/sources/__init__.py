"""Where a variance comes from."""
