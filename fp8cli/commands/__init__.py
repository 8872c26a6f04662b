"""One thin file per command: options in, library call, rendering out."""
