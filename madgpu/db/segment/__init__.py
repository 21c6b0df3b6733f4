"""What runs in a segment's database process, beside its worker."""
