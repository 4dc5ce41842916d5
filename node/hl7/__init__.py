"""HL7 v2 parsing and building."""
