"""What runs a job: its settings, its hosts, the endpoint, and the groups on it."""
