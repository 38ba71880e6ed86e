"""These modules compute results from other results. They import no framework."""
