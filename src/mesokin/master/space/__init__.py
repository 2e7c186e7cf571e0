"""The finite set of states on which a master equation is solved."""
