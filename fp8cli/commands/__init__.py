"""One thin file per command: each reads its flags, calls the library and prints the result."""
