"""Implements `doctor --live`: small runs that try on a real account what no stand-in can show."""
