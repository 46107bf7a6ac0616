"""Who is first among the jobs that wait: model queues, classes and fairness."""
