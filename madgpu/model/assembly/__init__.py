"""Puts an encoding, a network and compile parameters together, and checks that they fit."""
