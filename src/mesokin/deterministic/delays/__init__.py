"""Delayed steps in the rate equations, which make them delay differential equations."""
