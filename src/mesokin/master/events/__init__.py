"""Events in the master equation.

`rules` says what an event does to a state, `epochs` when the clock changes that, `search` finds the
states, and `timeline` moves probability among them.
"""
