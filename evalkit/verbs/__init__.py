"""One folder for each verb. They are not at the top, where `evalkit.label` is the function."""
