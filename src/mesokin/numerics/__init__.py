"""Numerical building blocks that know no chemistry."""
