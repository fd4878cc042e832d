"""Holds the Pulumi component resources, in a folder for each cloud.

Type tokens and child names are public: a new name makes Pulumi replace the resource.
"""
