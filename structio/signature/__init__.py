"""Bind a call, describe it, and compare two descriptions."""
