"""What the operator, the load pods and the kubectl plugin share: the API client and the formats stored in a cluster."""
