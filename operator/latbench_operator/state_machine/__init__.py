"""The phases of a target, and every transition between them. `next_step` is the way in.

All functions here are pure. They take an Observation of the cluster and return a Decision, which benchmark/advance.py
applies. No other module chooses a target's phase.

    Queued <-> Preparing -> Starting -> Running -> Collecting -> Done

A cancel, a failure, a wait that times out or a missed deadline takes a target from any earlier phase to Collecting.
A tuned target goes from Collecting back to Preparing for each further trial.
With a baseline target, every target does so for each further round.
A target that is measured again goes from Done back to Preparing.
"""
