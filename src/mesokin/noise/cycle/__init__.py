"""The noise of dividing cells in the long run."""
