"""These modules let a cell run as it would on its target, whether or not that device is here."""
