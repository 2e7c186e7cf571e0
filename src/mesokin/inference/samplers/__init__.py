"""Markov chains that draw from a posterior."""
