"""The stiff solver, and how it crosses discontinuities and singular rate laws."""
