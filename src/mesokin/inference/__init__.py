"""Likelihoods, fitting, uncertainty and posteriors."""
