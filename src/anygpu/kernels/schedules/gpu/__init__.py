"""GPU schedules: coalesced loads, tiles in local memory, and blocks in registers."""
