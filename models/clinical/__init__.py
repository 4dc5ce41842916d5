"""Parsing of clinical variables, shared by training tables, imports, HL7 and the console."""
