"""Start a job on a cluster, and keep it going."""
