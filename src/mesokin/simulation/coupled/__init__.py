"""Derivatives that have no score, as differences between coupled runs of two nearby networks."""
