"""Drawing a panel from a source, and writing its folder."""
