"""Who may join the queue: quotas and limits."""
