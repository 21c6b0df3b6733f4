"""Models that come from Keras files or from MADlib, or that are exported."""
