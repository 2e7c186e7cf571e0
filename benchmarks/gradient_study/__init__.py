"""The networks and estimators of `gradients.py`."""
