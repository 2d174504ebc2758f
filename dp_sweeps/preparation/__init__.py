"""`prepare`: from files of text to a dataset folder."""
