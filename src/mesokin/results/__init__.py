"""What the methods return: named arrays, status, tables and plots."""
