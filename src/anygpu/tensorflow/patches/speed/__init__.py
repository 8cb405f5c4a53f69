"""The patches that only save time. `catalog` lists them, with the source that each relies on."""
