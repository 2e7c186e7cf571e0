"""Hidden states, parameters and likelihoods from noisy time courses."""
