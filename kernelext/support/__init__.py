"""These small tools serve every other part: errors, progress, interrupts, caches and timing."""
