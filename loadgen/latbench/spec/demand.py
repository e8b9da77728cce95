"""Demand is defined beside the spec that holds it."""

from latbench.spec.benchmark import Demand as Demand
