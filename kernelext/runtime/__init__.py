"""Running a cell, or hand-written Metal, on a device."""
