"""Data format 1, for resuming the runs that began with it. No new run comes here.

These files must give exactly the tokens that those runs trained on, faults included, so they are never improved.
tests/stored/test_data_format_1.py pins their results, together with the code that they share with today's format.
"""
