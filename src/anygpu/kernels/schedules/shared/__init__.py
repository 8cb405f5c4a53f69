"""What the GPU and CPU schedules have in common."""
