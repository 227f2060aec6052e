"""The sentences of a result. Analysis holds the numbers; they are put into words only here."""
