"""Reads other tools' job files as gpufleet's."""
