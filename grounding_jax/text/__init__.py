"""Text processing: spans, inflection, class lists and the phrase parser."""
