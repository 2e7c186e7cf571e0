"""The log-likelihood of each kind of data, under each experiment's conditions."""
