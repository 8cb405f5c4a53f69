"""CPU schedules: packed panels and explicit vectors."""
