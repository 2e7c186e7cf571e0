"""The parts of `read_data`: from a file to cells, tables, times and individuals."""
