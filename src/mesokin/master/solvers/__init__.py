"""Solving a master equation on a given set of states: along time, or at rest."""
