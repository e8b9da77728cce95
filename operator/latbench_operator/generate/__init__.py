"""Makes crds/, docs/reference.md and the comparison chart's values schema from the models."""
