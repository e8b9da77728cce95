"""A vLLM look-alike, for trying and testing latbench without a GPU."""
