"""The chemical master equation, by finite state projection."""
