"""What the commands do. Nothing here names a method."""
