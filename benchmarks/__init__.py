"""`make bench`: compares madgpu with its alternatives, as ratios measured in one run."""
