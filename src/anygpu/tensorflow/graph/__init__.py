"""The graph hook, which replaces all that it can by clusters."""
