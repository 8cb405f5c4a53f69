"""The typed language in which schedules are written, and its printer for OpenCL C."""
