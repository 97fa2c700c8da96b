"""The forms of a report: text for a terminal, a page, and a trace for Perfetto."""
