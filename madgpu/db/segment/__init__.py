"""What runs beside a segment's worker."""
