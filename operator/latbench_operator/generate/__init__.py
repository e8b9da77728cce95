"""Makes crds/, docs/reference/fields.md and the comparison chart's values schema from the models."""
