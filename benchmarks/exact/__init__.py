"""The parts of the side-by-side benchmark of exact simulation, `simulation.py`."""
