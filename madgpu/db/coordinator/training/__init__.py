"""The coordinator's side of fit, autofit and tune."""
