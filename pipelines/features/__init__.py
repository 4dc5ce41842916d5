"""Named, fingerprinted feature sets."""
