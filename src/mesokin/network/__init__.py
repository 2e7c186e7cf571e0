"""Species, reactions, expressions, events, inputs, conservation laws and the text form."""
