"""From files to rows, from rows to tokens, and from those to batches."""
