"""The metrics of servers and GPUs: samples from a direct scrape or from Prometheus, and the figures made from them."""
