"""Tell a fault from rounding, and find where it enters."""
