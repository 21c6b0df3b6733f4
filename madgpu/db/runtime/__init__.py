"""The database process, its session and its catalog."""
