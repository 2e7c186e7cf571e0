"""Probabilities of rare events: exactly, or by weighted simulation."""
