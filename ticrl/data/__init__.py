"""Dataset readers, file decoders, the page cache, deduplication and splits."""
