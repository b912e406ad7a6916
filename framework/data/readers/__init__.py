"""Reading users' files and data sets as streams of records."""
