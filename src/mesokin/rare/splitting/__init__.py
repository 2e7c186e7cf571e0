"""Splitting, which needs no guide: as an estimator, and as the check of biased estimates."""
