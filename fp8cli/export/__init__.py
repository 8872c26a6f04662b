"""`fp8 export`: a checkpoint for serving, made a few rows of one tensor at a time."""
