"""Everything that exists only to open data that earlier releases stored."""
