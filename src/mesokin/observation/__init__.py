"""Data, what is observed of a model, and measurement noise."""
