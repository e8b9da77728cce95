"""Builds the requests that go to a server, and reads its replies."""
