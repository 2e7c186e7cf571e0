"""Tau-leaping and the chemical Langevin equation, and the step size that they share."""
