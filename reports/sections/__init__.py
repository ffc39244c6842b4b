"""The sections of a report. Each is a function that yields elements, or nothing if it has no data."""
