"""Whether the data could have come from the fitted model."""
