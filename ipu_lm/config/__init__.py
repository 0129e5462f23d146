"""Composes the layers' settings from defaults, a preset and flags. Imports no torch."""
