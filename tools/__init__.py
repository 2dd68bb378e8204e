"""Scripts that write and check the manual."""
