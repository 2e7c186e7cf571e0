"""Random small networks, and their exact answers by code that shares nothing with mesokin."""
