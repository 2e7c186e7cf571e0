"""Filters whose belief is a cloud of weighted particles."""
