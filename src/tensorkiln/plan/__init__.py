"""What the compiler hands to the runtime, as plain data, and its file format."""
