"""Each Python process that the tests start runs this first."""

import gc

# By default, the cycle collector takes a fifth of the time in walking the frameworks' objects.
gc.set_threshold(200_000, 10, 30)
