"""From the arguments of a simulation to chunks of runs, and on to what is kept of them."""
