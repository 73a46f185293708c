"""Run notebooks across real releases. Never imports torch."""
