"""PopART's private bindings, as far as Graphcore's popxl-addons uses them.

Each object here is a handle on one of the PopXL emulator's own.
"""
