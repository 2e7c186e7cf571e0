"""From starting values to a checked optimum."""
