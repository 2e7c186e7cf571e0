"""Limit cycles of the rate equations."""
