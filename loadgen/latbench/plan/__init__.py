"""From a spec to each request: its text, its length and when it is due."""
