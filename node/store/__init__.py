"""SQL access to the database, and the files that it indexes."""
