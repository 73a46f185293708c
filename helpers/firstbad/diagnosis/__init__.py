"""firstbad.diagnose: from a model to a verdict, culprits, a workaround and a repro."""
