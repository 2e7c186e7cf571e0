"""Writing a network as SBML."""
