"""Models that need no scheduler state: answer lengths, costs and the FCFS baseline."""
