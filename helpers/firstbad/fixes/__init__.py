"""One importable, reversible fix for each investigated bug."""
