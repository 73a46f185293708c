"""Checks for any model, one for each kind of bug that the investigations teach."""
