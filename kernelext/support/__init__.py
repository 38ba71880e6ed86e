"""Small tools that every other part uses: errors, progress, interrupts and caches."""
