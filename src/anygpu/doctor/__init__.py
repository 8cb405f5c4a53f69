"""Examining an installation: what is amiss on this machine, and how to mend it."""
