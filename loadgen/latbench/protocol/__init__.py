"""What is said to a server, and how its replies are read."""
