"""Events in the master equation.

`rules` says what an event does to a state, `search` finds the states and makes a `plan` of them,
and `timeline` moves probability among them.
"""
