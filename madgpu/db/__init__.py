"""What runs inside PL/Python. Standard library only, on Python 3.9."""
