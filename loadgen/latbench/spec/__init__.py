"""The manifest's models: the one source of validation, the CRDs and the field reference."""
