"""How far the linear noise approximation is off, and its next order."""
