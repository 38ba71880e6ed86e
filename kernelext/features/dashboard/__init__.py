"""These modules collect what `%dashboard` shows."""
