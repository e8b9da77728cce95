"""What servers and GPUs say of themselves: raw samples from a direct scrape or from Prometheus, and one analysis."""
