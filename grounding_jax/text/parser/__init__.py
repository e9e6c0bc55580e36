"""The phrase parser, which extracts a sentence's phrases and the relations between them."""
