"""Reading the chosen columns of a file, a data set or a DataFrame as rows of text."""
