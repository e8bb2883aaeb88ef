"""Shares a workload among the ranks of a job, through its key-value store."""
