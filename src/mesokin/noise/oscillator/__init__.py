"""Limit cycles, and the noise in their timing."""
