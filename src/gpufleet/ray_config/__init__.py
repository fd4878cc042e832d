"""Provides ray's system settings, profiles of them, and a drill that measures each profile."""
