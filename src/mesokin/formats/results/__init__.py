"""Fits and posteriors as JSON, in the format that docs/saving-fits.md describes."""
