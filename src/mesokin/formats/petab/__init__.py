"""PEtab problems, as a network, an observation and an experiment with periods."""
