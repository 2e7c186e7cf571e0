"""Dividing cells.

Along time a division is an event, to which `phases` adds a clock for cycles of a gamma length. At
rest, `cycle` writes one cycle as a time course, `ages` says how much each of its times counts, and
`generations` repeats it until cells are born as their mothers were.
"""
