"""From a failing model to its culprits, a repro and a workaround. Never imports torch."""
