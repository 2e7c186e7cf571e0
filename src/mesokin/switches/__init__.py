"""Switches: where a network has several stable states, and how long it takes to leave one."""
