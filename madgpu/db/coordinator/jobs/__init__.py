"""A job of any workload: it queues, starts workers, feeds them rows, and collects results."""
