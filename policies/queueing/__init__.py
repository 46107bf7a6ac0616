"""Who is first among the jobs that wait: model queues, blocked queues and fairness."""
