"""DIMSE services: Verification, Storage and Query/Retrieve."""
