"""Steered sampling: paths that follow a guide, and the two ways to build one.

For few molecules `fitting` solves for an `importance` function by `galerkin`'s method at
`collocation` states. For many, `arrivals` mixes a `tilt` along each `instanton`.
"""
