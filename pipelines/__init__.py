"""Files of one study in, measured lesions out."""
