"""Choosing fast species, and the network without them."""
