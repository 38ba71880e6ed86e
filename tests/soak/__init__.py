"""A long day's notebook in a real kernel, for test_long_day.py and benchmarks/soak.py."""
