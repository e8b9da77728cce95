"""The models of a manifest. Validation, the CRDs and the field reference are all made from them."""
