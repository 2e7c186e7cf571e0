"""Runs side by side in lanes, with their outputs, events and scores, for any simulator."""
