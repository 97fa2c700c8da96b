"""Run calls that wait at the same time as one batch."""
