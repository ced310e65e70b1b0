"""Files to arrays, and arrays back to files."""
