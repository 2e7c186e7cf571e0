"""SBML Levels 2 and 3. Importing a module of this package imports libsbml."""
