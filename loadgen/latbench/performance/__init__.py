"""A model of one server, fitted to the token times of a few probes and run in virtual time."""
