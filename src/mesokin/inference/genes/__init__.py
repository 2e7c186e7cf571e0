"""One network fitted to each of many genes, whose searches advance side by side."""
