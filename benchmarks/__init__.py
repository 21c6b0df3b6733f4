"""`make bench`: madgpu beside its alternatives, as ratios measured in one run."""
