"""Fixed delays that feed nothing back.

What lies downstream of such a step at the time t is what the network without the delay holds at
t - τ, and what waits is what was started since then. `variants` writes each delayed reaction in
those two forms, and `layers` says when each is in force.
"""
