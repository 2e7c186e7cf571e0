"""How well the data determine the estimates."""
