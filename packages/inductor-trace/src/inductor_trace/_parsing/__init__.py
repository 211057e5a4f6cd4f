"""Read the text and records that torch writes. Recording and importing share all of this."""
