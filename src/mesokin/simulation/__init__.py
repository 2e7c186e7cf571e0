"""Exact and approximate simulation of ensembles, and its gradients."""
