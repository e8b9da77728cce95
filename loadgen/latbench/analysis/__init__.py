"""Turns the workers' request records into a stage's figures, and checks whether those can be trusted."""
