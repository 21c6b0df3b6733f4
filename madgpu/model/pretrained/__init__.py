"""Describes and checks a Hugging Face model, with the standard library alone."""
