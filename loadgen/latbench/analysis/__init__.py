"""From request records to the figures of a stage, and whether they can be trusted."""
