"""From users' files to rows of tokens, in memory that does not grow with the corpus."""
