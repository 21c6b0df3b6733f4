"""A folder for each kind of work. See `protocol/workload.py`."""
