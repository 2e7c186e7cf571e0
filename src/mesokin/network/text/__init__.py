"""The text form of a network: reading it, and typesetting it."""
