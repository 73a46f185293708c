"""Is a result right? Its leaves, the rounding that they may have, and the outcome. Never imports torch."""
